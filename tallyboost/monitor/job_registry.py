"""The scheduler plugin that stores the status of running and recent jobs, and serves it."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager

from distributed import Scheduler, SchedulerPlugin
from tornado import web

from tallyboost.monitor import _compat
from tallyboost.monitor.status import TERMINAL_PHASES, JobStatus

DASHBOARD_ROUTE = "tallyboost"
STATUS_OPERATION = "tallyboost_status"  # the remote call that updates a job's status
MAX_ENDED_JOBS = 20

logger = logging.getLogger("tallyboost")


class JobRegistry(SchedulerPlugin):
    """Serves job statuses as JSON, a dashboard page and Prometheus metrics."""

    name = "tallyboost"
    idempotent = True  # an HTTP route cannot be removed

    async def start(self, scheduler: Scheduler) -> None:
        self._jobs: dict[str, JobStatus] = {}
        self._client_ids: dict[str, str] = {}  # by the id of a running job
        self._has_page = False
        _compat.add_rpc_handler(scheduler, STATUS_OPERATION, self._handle_status)
        pattern = rf"(?:/.*)?/{DASHBOARD_ROUTE}\.json"  # under any prefix
        _compat.add_http_route(scheduler, pattern, _JsonHandler, registry=self)
        with _optional_dependency():  # Bokeh
            from tallyboost.monitor.dashboard import add_dashboard_page

            self._has_page = add_dashboard_page(scheduler, DASHBOARD_ROUTE, self)
        with _optional_dependency():  # prometheus_client
            from tallyboost.monitor.prometheus import JOB_SOURCES

            JOB_SOURCES.add(self)

    def list_jobs(self) -> list[JobStatus]:
        """Return every stored status, newest job first."""
        return list(self._jobs.values())[::-1]

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        abandoned = {"phase": "abandoned", "seconds_left": None, "seconds_a_round": None}
        for job_id in [job_id for job_id, owner in self._client_ids.items() if owner == client]:
            self._store_status(self._jobs[job_id] | abandoned, client)

    async def close(self) -> None:
        self._jobs.clear()
        self._client_ids.clear()

    def _handle_status(self, status: str, client_id: str) -> bool:
        self._store_status(json.loads(status), client_id)
        return self._has_page

    def _store_status(self, status: JobStatus, client_id: str) -> None:
        self._jobs[status["id"]], self._client_ids[status["id"]] = status, client_id
        if status["phase"] in TERMINAL_PHASES:
            del self._client_ids[status["id"]]
            ended_ids = [job_id for job_id in self._jobs if job_id not in self._client_ids]
            for job_id in ended_ids[:-MAX_ENDED_JOBS]:
                del self._jobs[job_id]


@contextmanager
def _optional_dependency() -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        logger.info("Part of tallyboost's monitoring is disabled: %s", error)


class _JsonHandler(web.RequestHandler):
    def initialize(self, registry: JobRegistry) -> None:
        self._registry = registry

    def get(self) -> None:
        self.write({"jobs": self._registry.list_jobs()})
