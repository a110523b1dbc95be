"""Jobs that write one row to each part, and that can be paused at any line of the protocol."""

import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from tallyboost import TallyboostError
from tallyboost.io import output, staging


def stage_part(directory, index, row):
    with directory.create_file(index) as path:
        pq.write_table(pa.table({"row": [row]}), path, filesystem=directory.filesystem)
    return path


def write_parts(url, rows, storage_options=None):
    with output.open_output(str(url), storage_options) as transaction:
        stage_part(transaction.staging, 0, -1)  # from an attempt that failed
        transaction.commit([stage_part(transaction.staging, *part) for part in enumerate(rows)])


@contextmanager
def pause_at_line(job, line_count, error=None):
    """Pause `job` after `line_count` lines, as if it were killed. It resumes on exit.

    With `error`, it raises that instead of pausing. Yields the future of whether it succeeded.
    """
    paused, resumed, counter = threading.Event(), threading.Event(), itertools.count()

    def trace_line(frame, event, argument):
        if frame.f_code.co_filename not in (output.__file__, staging.__file__):
            return None
        if event == "line" and next(counter) == line_count:
            if error:
                raise error
            paused.set()
            resumed.wait()
        return trace_line

    def run_job():
        sys.settrace(trace_line)
        try:
            job()
        except (TallyboostError, KeyboardInterrupt):
            return False
        finally:
            sys.settrace(None)
            paused.set()
        return True

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(run_job)
        paused.wait()
        try:
            yield future
        finally:
            resumed.set()
    future.result()
