"""The client's connection to the scheduler: receives worker samples and sends the job's status."""

from __future__ import annotations

import json
from concurrent.futures import Future, wait
from urllib.parse import urljoin

from distributed import Client

from tallyboost.monitor import _compat
from tallyboost.monitor.job_registry import DASHBOARD_ROUTE, STATUS_OPERATION, JobRegistry
from tallyboost.monitor.status import JobStatus
from tallyboost.monitor.worker_metrics import EVENT_TOPIC, SampleHandler, WorkerSample

PUBLISH_TIMEOUT_SECONDS = 5.0  # for the final status of a job

_sample_handlers: dict[tuple[str, str], SampleHandler] = {}  # by client id and job id


class StatusPublisher:
    """Publishes the status of `job_id` through `client`, and passes its samples to `on_sample`."""

    def __init__(self, client: Client, job_id: str, on_sample: SampleHandler) -> None:
        self._client, self._key = client, (client.id, job_id)
        self._pending: Future[None] | None = None
        self._is_registered = self._has_page = False
        _sample_handlers[self._key], client_id = on_sample, client.id

        # A client has one handler per topic, but several of its threads may be training.
        def dispatch_event(event: tuple[float, WorkerSample]) -> None:
            if handler := _sample_handlers.get((client_id, event[1]["job_id"])):
                handler(event[1])

        client.subscribe_topic(EVENT_TOPIC, dispatch_event)

    def publish(self, status: JobStatus, is_final: bool) -> None:
        """Send `status`. Blocks if `is_final`; otherwise drops it while a send is pending."""
        if pending := self._pending:
            if not wait([pending], PUBLISH_TIMEOUT_SECONDS * is_final).done:
                return
            if not self._is_registered:  # re-raise: a retry would only fill the scheduler's log
                pending.result()
        coroutine = self._send_status(json.dumps(status, allow_nan=False))
        self._pending = _compat.submit_coroutine(self._client, coroutine)
        if is_final:
            self._pending.result(PUBLISH_TIMEOUT_SECONDS)

    def get_dashboard_url(self) -> str | None:
        """Return the page's URL, or None until the scheduler confirms that it serves the page."""
        return urljoin(self._client.dashboard_link, DASHBOARD_ROUTE) if self._has_page else None

    def close(self) -> None:
        del _sample_handlers[self._key]

    async def _send_status(self, status: str) -> None:
        client = self._client
        if not self._is_registered:
            await client.register_plugin(JobRegistry())
            self._is_registered = True
        self._has_page = await _compat.call_scheduler(
            client, STATUS_OPERATION, status=status, client_id=client.id
        )
