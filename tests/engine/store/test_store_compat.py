"""The contract between the page store and the private layout of distributed."""

import subprocess
import sys


def test_system_memory_limit_equals_dasks_without_importing_dask():
    script = """
import sys
from tallyboost.engine.store._compat import get_system_memory_limit

limit = get_system_memory_limit()
assert not {"dask", "distributed"} & set(sys.modules)
from distributed.system import MEMORY_LIMIT

assert limit == MEMORY_LIMIT > 0
"""
    subprocess.run([sys.executable, "-c", script], check=True)
