"""Overrides of process-wide settings, which are restored when their last concurrent user ends."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import pyarrow as pa


class _SharedSetting:
    """Applies the largest requested value. A value that the application sets meanwhile is kept."""

    def __init__(self, get_value: Callable[[], Any], set_value: Callable[[Any], None]) -> None:
        self._get_value, self._set_value = get_value, set_value
        self._lock = threading.RLock()  # the garbage collector may close a reader at any moment
        self._requests: list[Any] = []
        self._original = self._applied = None

    @contextmanager
    def override(self, value: Any) -> Iterator[None]:
        self._update(self._requests.append, value)
        try:
            yield
        finally:
            self._update(self._requests.remove, value)

    def _update(self, change_requests: Callable[[Any], None], value: Any) -> None:
        with self._lock:
            current = self._get_value()
            if not self._requests or current != self._applied:
                self._original = current
            change_requests(value)
            self._applied = max(self._requests, default=self._original)
            if self._applied != current:
                self._set_value(self._applied)


# By process id and name: a forked child must not inherit a held lock, or its parent's requests.
_settings: dict[tuple[int, str], _SharedSetting] = {}


def _get_setting(name: str, get_value: Callable, set_value: Callable) -> _SharedSetting:
    return _settings.setdefault((os.getpid(), name), _SharedSetting(get_value, set_value))


def override_arrow_threads(thread_count: int) -> AbstractContextManager[None]:
    """Resize Arrow's thread pool to `thread_count`. The default is 1 on a Dask worker."""
    return _get_setting("pyarrow", pa.cpu_count, pa.set_cpu_count).override(thread_count)


def set_environment_default(name: str, value: str) -> AbstractContextManager[None]:
    """Set the environment variable `name` to `value`, unless it is already set."""
    accessors = functools.partial(os.environ.get, name), functools.partial(_set_variable, name)
    return _get_setting(name, *accessors).override(os.environ.get(name, value))


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
