"""Isolates optional components, such as monitoring, so that their errors never fail a job."""

from __future__ import annotations

import logging

from tallyboost.exceptions import JobAbortedError

logger = logging.getLogger("tallyboost")


class CircuitBreaker:
    """A context that suppresses `component`'s errors. The first is logged and sets `is_tripped`."""

    def __init__(self, component: str) -> None:
        self._component, self.is_tripped = component, False

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception) or isinstance(error, JobAbortedError):
            return False
        if not self.is_tripped:
            logger.warning("Training continues without %s: %r", self._component, error)
        self.is_tripped = True
        return True
