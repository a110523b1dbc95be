"""An output directory is complete or unreadable, wherever its job stops."""

import functools
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import dask.dataframe as dd
import duckdb
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from output_support import pause_at_line, stage_part, write_parts
from support import make_table

import tallyboost as tb
from tallyboost.io.fragment import ScanOptions
from tallyboost.io.output import open_output
from tallyboost.io.source import open_data_source

FIRST_ROWS, SECOND_ROWS, THIRD_ROWS = [0, 1, 2, 3], [10, 11], [20, 21, 22]
LINE_COUNTS = st.sampled_from(range(480))


def read_with_tallyboost(path):
    fragments, options = open_data_source(path).fragments, ScanOptions(["row"])
    batches = (batch for fragment in fragments for batch in fragment.read_batches(options, 9))
    return [row for batch in batches for row in batch["row"].to_pylist()]


def read_with_duckdb(pattern):
    return [row for (row,) in duckdb.sql(f"select row from read_parquet('{pattern}')").fetchall()]


READERS = [
    lambda path: pq.read_table(path)["row"].to_pylist(),
    lambda path: pd.read_parquet(path)["row"].tolist(),
    lambda path: dd.read_parquet(path)["row"].compute(scheduler="sync").tolist(),
    lambda path: pl.read_parquet(path)["row"].to_list(),
    lambda path: read_with_duckdb(f"{path}/**/*.parquet"),
    read_with_tallyboost,
]


def assert_complete_or_unreadable(path, *candidates):
    """Also for readers of the parent directory, of which `path` is a partition."""
    for reader in [*READERS, lambda path: read_with_duckdb(f"{path}/**")]:
        for directory in (path, path.parent):
            rows = []
            with suppress(Exception):
                rows = reader(directory)
            assert rows in ([], *candidates)
    if (path / "_SUCCESS").exists():
        assert READERS[0](path) in candidates


def assert_committed(path, rows):
    names = ["_SUCCESS", *(f"part-{index:08d}.parquet" for index in range(len(rows)))]
    assert sorted(os.listdir(path)) == names and READERS[0](path) == rows
    assert os.listdir(path.parent) == [path.name]


def create_output_path(tmp_path, exists):
    path = Path(tempfile.mkdtemp(dir=tmp_path)) / "day=3"
    if exists:
        path.mkdir()
    return path


def test_every_reader_reads_committed_output(tmp_path):
    write_parts(tmp_path / "new", FIRST_ROWS)
    assert [reader(tmp_path / "new") for reader in READERS] == [FIRST_ROWS] * len(READERS)


@pytest.mark.parametrize("exists", [False, True])
@settings(max_examples=25)
@given(line_count=LINE_COUNTS, error=st.sampled_from([None, None, KeyboardInterrupt]))
def test_a_job_stopped_at_any_line_can_be_run_again(tmp_path, exists, line_count, error):
    path = create_output_path(tmp_path, exists)
    with pause_at_line(functools.partial(write_parts, path, FIRST_ROWS), line_count, error):
        assert_complete_or_unreadable(path, FIRST_ROWS)
        expected = FIRST_ROWS if (path / "_SUCCESS").exists() else SECOND_ROWS
        if expected == SECOND_ROWS:
            write_parts(path, expected)
            assert_complete_or_unreadable(path, expected)
    assert READERS[0](path) == expected
    if not error:
        assert_committed(path, expected)


@settings(max_examples=100)
@given(exists=st.booleans(), line_counts=st.tuples(LINE_COUNTS, LINE_COUNTS), fifo=st.booleans())
def test_three_interleaved_jobs_commit_exactly_one_output(tmp_path, exists, line_counts, fifo):
    path, succeeded = create_output_path(tmp_path, exists), []
    with ExitStack() as first_stack, ExitStack() as second_stack:
        jobs = zip((first_stack, second_stack), (FIRST_ROWS, SECOND_ROWS), line_counts, strict=True)
        futures = [
            stack.enter_context(pause_at_line(functools.partial(write_parts, path, rows), count))
            for stack, rows, count in jobs
        ]
        with suppress(KeyError, OSError, ValueError):
            assert READERS[0](path) in ([], FIRST_ROWS, SECOND_ROWS)
        if fifo:
            first_stack.close()
        with suppress(tb.TallyboostError):
            write_parts(path, THIRD_ROWS)
            succeeded.append(THIRD_ROWS)
    succeeded += [r for r, f in zip((FIRST_ROWS, SECOND_ROWS), futures, strict=True) if f.result()]
    assert len(succeeded) == 1
    assert_committed(path, succeeded[0])


def kill_during_commit(path):
    script = f"""
import os, signal
from output_support import write_parts
def replace(source, target):
    if target.endswith("part-00000002.parquet"):
        os.kill(os.getpid(), signal.SIGKILL)
    os.rename(source, target)
os.replace = replace
write_parts({str(path)!r}, {FIRST_ROWS})
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    process = subprocess.run([sys.executable, "-c", script], env=environment, check=False)
    assert process.returncode == -signal.SIGKILL


def test_a_rerun_after_sigkill_keeps_user_files_and_deletes_uncommitted_parts(tmp_path):
    kill_during_commit(path := create_output_path(tmp_path, True))
    assert_complete_or_unreadable(path)
    (path / "notes.txt").write_text("user data")
    names = sorted(os.listdir(path))
    with pytest.raises(tb.TallyboostError, match=r"is not empty \(notes.txt\)"):
        write_parts(path, SECOND_ROWS)
    assert sorted(os.listdir(path)) == names
    (path / "notes.txt").unlink()
    write_parts(path, SECOND_ROWS)
    assert_committed(path, SECOND_ROWS)


def test_a_dead_clients_staged_files_are_deleted_before_the_rerun_writes(tmp_path):
    kill_during_commit(path := create_output_path(tmp_path, False))
    with open_output(str(path), None) as transaction:
        assert list(map(str, path.parent.iterdir())) == [transaction.staging.path]
    assert not os.listdir(path.parent)


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("name", ["part-00000000.parquet", "_SUCCESS", ".hidden"])
def test_a_file_that_appears_during_the_job_is_kept(tmp_path, exists, name):
    path = create_output_path(tmp_path, exists)
    raises_error = pytest.raises(tb.TallyboostError, match="is not empty")
    with raises_error, open_output(str(path), None) as transaction:
        path.mkdir(exist_ok=True)
        (path / name).write_text("user data")
        transaction.commit([stage_part(transaction.staging, 0, 1)])
    assert sorted(path.parent.rglob("*")) == [path, path / name]
    assert (path / name).read_text() == "user data"


@pytest.mark.parametrize("exists", [False, True])
def test_a_stale_worker_cannot_alter_committed_output(tmp_path, exists):
    path = create_output_path(tmp_path, exists)
    with ExitStack() as stack:
        with open_output(str(path), None) as transaction:
            with transaction.staging.create_file(0) as stale_path:
                stale_file = stack.enter_context(open(stale_path, "wb"))
            transaction.commit([stage_part(transaction.staging, 0, 5)])
        stale_file.write(b"late")
    with pytest.raises(tb.TallyboostError, match="Cannot find"):
        stage_part(transaction.staging, 1, 6)
    assert_committed(path, [5])


def test_an_existing_directory_keeps_its_inode_and_mode(tmp_path, monkeypatch):
    path = create_output_path(tmp_path, True)
    path.chmod(0o710)
    monkeypatch.chdir(path)
    before = path.stat()
    write_parts(".", FIRST_ROWS)
    assert (path.stat().st_ino, path.stat().st_mode) == (before.st_ino, before.st_mode)
    assert_committed(path, FIRST_ROWS)


@pytest.mark.parametrize("exists", [False, True])
def test_a_symbolic_link_is_followed(tmp_path, exists):
    path = create_output_path(tmp_path, exists)
    (tmp_path / "link").symlink_to(path)
    write_parts(tmp_path / "link", FIRST_ROWS)
    assert (tmp_path / "link").is_symlink()
    assert_committed(path, FIRST_ROWS)


def test_a_file_is_not_an_output_directory(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(tb.TallyboostError, match="is not empty"):
        write_parts(tmp_path / "file", FIRST_ROWS)
    with pytest.raises(tb.TallyboostError, match=r"Cannot write .*file/below"):
        write_parts(tmp_path / "file" / "below", FIRST_ROWS)


def test_predictions_on_a_cluster_are_committed_in_row_order(clusters, tmp_path):
    table, path = make_table(20_000), tmp_path / "scores" / "today"
    model = tb.train(table, "label", objective="binary:logistic", n_estimators=2, device="cpu")
    options = {"client": clusters(2), "device": "cpu"}
    model.predict_to_parquet(table, path, keep="f0", **options)
    assert pq.read_table(path)["f0"].equals(table["f0"]) and (path / "_SUCCESS").exists()
    assert os.listdir(path.parent) == ["today"]
    with pytest.raises(tb.TallyboostError, match="do not share"):
        model.predict_to_parquet(table, "memory://unshared", **options)
    model.predict_to_parquet(table, "memory://unshared", device="cpu")
    assert open_data_source("memory://unshared").row_count == len(table)
