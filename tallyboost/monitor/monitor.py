"""The client's monitor of one job: a thread that updates the progress bar and the dashboard."""

from __future__ import annotations

import logging
import sys
import threading
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tallyboost.console import is_interactive, write_line
from tallyboost.engine.circuit_breaker import CircuitBreaker
from tallyboost.engine.coordinator import TrainingCoordinator
from tallyboost.engine.job import Job
from tallyboost.monitor.progress import ProgressBar
from tallyboost.monitor.status import StatusTracker
from tallyboost.monitor.worker_metrics import InstrumentedWork

if TYPE_CHECKING:
    from distributed import Client

    from tallyboost.monitor.publisher import StatusPublisher

POLL_INTERVAL_SECONDS = 0.5

logger = logging.getLogger("tallyboost")


class Monitor:
    """Shows `coordinator`'s job on `client`'s dashboard and, if `verbose`, in a progress bar.

    With neither a dashboard nor a progress bar, it does nothing.
    """

    def __init__(
        self, coordinator: TrainingCoordinator, client: Client | None, verbose: bool
    ) -> None:
        self._tracker, self._client, self._verbose = StatusTracker(coordinator), client, verbose
        self._bar: ProgressBar | None = None
        self._publisher: StatusPublisher | None = None
        self._dashboard_url: str | None = None
        self._status_breaker = CircuitBreaker("monitoring")
        self._bar_breaker = CircuitBreaker("the progress bar")
        self._dashboard_breaker = CircuitBreaker("the dashboard page")
        self._uses_dashboard = bool(client) and _is_dashboard_enabled()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._poll, name="tallyboost-monitor", daemon=True)

    def __enter__(self) -> Monitor:
        with self._bar_breaker:
            if self._verbose and is_interactive():
                self._bar = ProgressBar()
        with self._dashboard_breaker:
            if self._client and (self._bar or self._uses_dashboard):
                from tallyboost.monitor.publisher import StatusPublisher  # imports Dask

                tracker = self._tracker
                self._publisher = StatusPublisher(self._client, tracker.job_id, tracker.add_sample)
        if self._bar or self._publisher:
            self._thread.start()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if not (self._bar or self._publisher):
            return
        self._stopped.set()
        try:
            self._thread.join()
            if error_type is None:
                self._refresh("finished")
            elif issubclass(error_type, KeyboardInterrupt):
                self._refresh("interrupted")
            else:  # the message may contain credentials, and the dashboard has no authentication
                self._refresh("failed", error_type.__name__)
        finally:
            with self._bar_breaker:
                if self._bar:
                    self._bar.close()
            with self._dashboard_breaker:
                if self._publisher:
                    self._publisher.close()

    def instrument_job(self, job: Job) -> Job:
        """Return a copy of `job` whose workers send their metrics to this monitor."""
        if not (self._bar or self._publisher):
            return job
        tracker = self._tracker
        on_sample = None if self._client else tracker.add_sample
        work = InstrumentedWork(job.worker_function, tracker.job_id, on_sample)

        def record_worker_loss() -> None:
            tracker.record_worker_loss()
            work.attempt = tracker.attempt

        return replace(job, worker_function=work, on_worker_loss=record_worker_loss)

    def build_report(self) -> dict[str, Any]:
        """Return the monitor's entries of `Model.report`."""
        return {"training_scores": self._tracker.get_training_scores()}

    def _poll(self) -> None:
        self._refresh()
        while not self._stopped.wait(POLL_INTERVAL_SECONDS):
            self._refresh()

    def _refresh(self, terminal_phase: str | None = None, error_name: str | None = None) -> None:
        with self._status_breaker:
            status = self._tracker.get_status(terminal_phase, error_name)
            with self._dashboard_breaker:
                if self._publisher and self._uses_dashboard:
                    self._publisher.publish(status, is_final=bool(terminal_phase))
                    if not self._dashboard_url and (url := self._publisher.get_dashboard_url()):
                        self._dashboard_url = url
                        self._log(f"dashboard: {url}")
            with self._bar_breaker:
                if self._bar:
                    self._bar.update(status)

    def _log(self, message: str) -> None:
        logger.info(message)
        if self._bar:
            write_line(message)
        elif self._verbose:
            sys.stderr.write(f"{message}\n")  # a single write, since the job's thread also prints


def _is_dashboard_enabled() -> bool:
    import dask

    return bool(dask.config.get("tallyboost.dashboard", True))
