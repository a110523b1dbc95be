"""The page store's only use of a private detail of distributed: the location of `system.py`."""

from __future__ import annotations

import functools
import importlib.util
import runpy
from pathlib import Path


@functools.cache
def get_system_memory_limit() -> int:
    """Return `distributed.system.MEMORY_LIMIT`, which respects cgroup and rlimit settings.

    Only that file is executed: importing distributed would take a fifth of a short local job.
    """
    spec = importlib.util.find_spec("distributed")
    assert spec and spec.origin
    return runpy.run_path(str(Path(spec.origin).with_name("system.py")))["MEMORY_LIMIT"]
