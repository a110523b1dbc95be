"""A file that changes during a job is an error that names it. An identical copy is accepted."""

import io
import os
import uuid

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tallyboost as tb
from tallyboost import core, training
from tallyboost.io import file_identity
from tallyboost.io.fragment import ScanOptions
from tallyboost.io.source import open_data_source

OPTIONS = {"n_estimators": 1, "objective": "reg:squarederror"}
CHANGE_ERROR = r"part-07\.parquet changed during the job"
LONG_ROW_COUNT = 20_000  # the checksum only samples a file of this length


def create_versions(row_count, reverse=False):
    """Two files with equal sizes and footers: two rows are swapped, or all are reversed."""
    values = np.arange(row_count, dtype=np.float64)
    swapped, index = values.copy(), row_count // 3
    swapped[[index, index + 1]] = index + 1, index
    versions = []
    for column in (values, values[::-1] if reverse else swapped):
        table, buffer = pa.table({"x": column, "y": values}), io.BytesIO()
        pq.write_table(table, buffer, compression="none", use_dictionary=False)
        versions.append(buffer.getvalue())
    assert len(versions[0]) == len(versions[1])
    assert pq.read_metadata(io.BytesIO(versions[0])) == pq.read_metadata(io.BytesIO(versions[1]))
    return versions


def write_old_file(path, content):
    path.write_bytes(content)
    os.utime(path, (10**9, 10**9))
    return path


def replace_file(path, content):
    path.with_name(".new").write_bytes(content)
    path.with_name(".new").replace(path)


def rewrite_file(path, content):
    with path.open("r+b") as file:
        file.write(content)


def run_after_planning(monkeypatch, module, action):
    def open_and_run(*args):
        dataset = open_data_source(*args)
        action()
        return dataset

    monkeypatch.setattr(module, "open_data_source", open_and_run)


def count_rows(fragment):
    return sum(batch.row_count for batch in fragment.read_batches(ScanOptions(["x"]), 1000))


@pytest.mark.parametrize("change", [replace_file, rewrite_file])
@pytest.mark.parametrize(("file_count", "row_count"), [(1, 99), (1, LONG_ROW_COUNT), (40, 99)])
def test_training_names_a_changed_file(
    device_type, tmp_path, monkeypatch, change, file_count, row_count
):
    old, new = create_versions(row_count)
    paths = [write_old_file(tmp_path / f"part-{7 + i:02d}.parquet", old) for i in range(file_count)]
    run_after_planning(monkeypatch, training, lambda: change(paths[0], new))
    with pytest.raises(tb.TallyboostError, match=CHANGE_ERROR):
        tb.train(tmp_path, "y", device=device_type, **OPTIONS)


def test_a_worker_names_a_changed_file(clusters, tmp_path, monkeypatch):
    old, new = create_versions(LONG_ROW_COUNT)
    path = write_old_file(tmp_path / "part-07.parquet", old)
    model = tb.train(path, "y", **OPTIONS)
    run_after_planning(monkeypatch, core, lambda: replace_file(path, new))
    with pytest.raises(tb.TallyboostError, match=CHANGE_ERROR):
        model.predict_to_parquet(path, tmp_path / "out", keep="x", client=clusters(2), device="cpu")


@pytest.mark.parametrize("content", [b"", b"not Parquet", create_versions(50)[0]], ids=len)
def test_a_file_with_other_content_is_reported_as_changed(tmp_path, content):
    path = write_old_file(tmp_path / "part-07.parquet", create_versions(99)[0])
    (fragment,) = open_data_source(path).fragments
    path.write_bytes(content)
    with pytest.raises(tb.TallyboostError, match=CHANGE_ERROR):
        count_rows(fragment)


def test_a_rewrite_while_the_file_is_open_is_detected_at_the_next_batch(tmp_path):
    old, new = create_versions(LONG_ROW_COUNT)
    (fragment,) = open_data_source(
        path := write_old_file(tmp_path / "part-07.parquet", old)
    ).fragments
    batches = fragment.read_batches(ScanOptions(["x"]), 1000)
    next(batches)
    rewrite_file(path, new)
    with pytest.raises(tb.TallyboostError, match=CHANGE_ERROR):
        next(batches)


def test_a_rewrite_that_restores_the_modification_time_is_detected(tmp_path):
    old, new = create_versions(LONG_ROW_COUNT, reverse=True)
    (fragment,) = open_data_source(
        path := write_old_file(tmp_path / "part-07.parquet", old)
    ).fragments
    replace_file(path, new)
    os.utime(path, (10**9, 10**9))
    with pytest.raises(tb.TallyboostError, match=CHANGE_ERROR):
        count_rows(fragment)


def test_new_permissions_and_links_are_not_changes(tmp_path):
    path = write_old_file(tmp_path / "part-07.parquet", create_versions(LONG_ROW_COUNT)[0])
    (fragment,) = open_data_source(path).fragments
    path.chmod(0o400)
    os.link(path, tmp_path / "backup")
    assert count_rows(fragment) == LONG_ROW_COUNT


def test_another_host_accepts_only_an_identical_and_stable_copy(tmp_path, monkeypatch):
    old, swapped = create_versions(LONG_ROW_COUNT)
    (fragment,) = open_data_source(
        path := write_old_file(tmp_path / "part-07.parquet", old)
    ).fragments
    monkeypatch.setattr(file_identity, "get_host_id", lambda: "another-host")
    replace_file(path, create_versions(LONG_ROW_COUNT, reverse=True)[1])
    with pytest.raises(tb.TallyboostError, match=CHANGE_ERROR):
        count_rows(fragment)
    replace_file(path, old)
    os.utime(path, (5, 5))
    assert count_rows(fragment) == LONG_ROW_COUNT
    rewrite_file(path, swapped)
    with pytest.raises(tb.TallyboostError, match=CHANGE_ERROR):
        count_rows(fragment)


def test_a_replaced_object_without_a_version_tag_is_named():
    old, new = create_versions(LONG_ROW_COUNT)
    filesystem, path = fsspec.filesystem("memory"), f"/{uuid.uuid4().hex}/part-07.parquet"
    filesystem.pipe(path, old)
    (fragment,) = open_data_source(f"memory://{path}").fragments
    assert count_rows(fragment) == LONG_ROW_COUNT
    filesystem.pipe(path, new)
    with pytest.raises(tb.TallyboostError, match=CHANGE_ERROR):
        count_rows(fragment)


@pytest.mark.parametrize("batches_before_change", [0, 1])
def test_a_replaced_s3_object_is_named(store, bucket, batches_before_change):
    old, new = create_versions(LONG_ROW_COUNT)
    store.filesystem.pipe(url := f"{bucket}/rows/part-07.parquet", old)
    (fragment,) = open_data_source(f"{bucket}/rows", store.options).fragments
    store.filesystem.pipe(url, old)
    assert count_rows(fragment) == LONG_ROW_COUNT
    batches = fragment.read_batches(ScanOptions(["x"]), 1000)
    for _ in range(batches_before_change):
        next(batches)
    store.filesystem.pipe(url, new)
    with pytest.raises(tb.TallyboostError, match=CHANGE_ERROR):
        list(batches)
