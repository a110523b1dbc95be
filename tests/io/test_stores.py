"""Object stores, against an S3 server on loopback that accepts any credentials."""

import functools
import gc
import http.server
import logging
import re
import traceback
import tracemalloc
import uuid

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from output_support import pause_at_line, stage_part, write_parts
from s3_support import KEY, SECRET, TABLE, TOKEN, run_server, upload_table
from support import make_table, serialize_model, start_cpu_cluster, write_parquet_files

import tallyboost as tb
from tallyboost.io.fragment import ScanOptions
from tallyboost.io.output import open_output
from tallyboost.io.source import open_data_source

SMALL_PARAMS = {"n_estimators": 3, "max_depth": 3}


@pytest.fixture(scope="module")
def client(store):
    """Started after the store, so that its workers inherit that environment."""
    with start_cpu_cluster(2) as cluster_client:
        yield cluster_client


def assert_no_credentials(*texts):
    for part in (KEY, TOKEN, *SECRET.split("/")[1:]):
        assert not any(part in str(text) for text in texts)


def get_error_message(call, *args, **options):
    with pytest.raises(tb.TallyboostError) as caught:
        call(*args, **options)
    assert_no_credentials(*traceback.format_exception(caught.value))
    return str(caught.value)


def train_and_predict(store, bucket, checkpoint_directory, **placement):
    options, data = {"storage_options": store.options, **placement}, f"{bucket}/data"
    model = tb.train(
        data,
        "label",
        valid=f"{data}/*/part",
        checkpoint=checkpoint_directory,
        **SMALL_PARAMS,
        **options,
    )
    expected = tb.train(TABLE, "label", valid=TABLE, device=placement["device"], **SMALL_PARAMS)
    assert serialize_model(model) == serialize_model(expected)
    scores = expected.predict(TABLE)
    np.testing.assert_array_equal(model.predict(data, storage_options=store.options), scores)
    assert model.evaluate(data, **options) == expected.evaluate(TABLE, device=placement["device"])
    model.predict_to_parquet(data, f"{bucket}/out", keep="day", **options)
    store.filesystem.invalidate_cache()
    parts = store.filesystem.cat(f"{bucket}/out/*.parquet")
    written = pa.concat_tables(pq.read_table(pa.py_buffer(parts[name])) for name in sorted(parts))
    assert written["day"].equals(TABLE["day"])
    np.testing.assert_allclose(written["prediction"], scores, atol=1e-6)
    assert "is not empty" in get_error_message(
        model.predict_to_parquet, data, f"{bucket}/out", **options
    )
    saved = [path.read_bytes() for path in checkpoint_directory.iterdir()]
    assert_no_credentials(serialize_model(model), model.report, model.settings, *saved)
    return model


def test_s3_in_one_process(store, bucket, device_type, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    train_and_predict(store, bucket, tmp_path, device=device_type)
    assert_no_credentials(caplog.text, open_data_source(bucket, store.options))


def test_s3_on_a_cluster_logs_no_credentials(store, bucket, client, tmp_path):
    options = {"client": client, "device": "cpu"}
    model = train_and_predict(store, bucket, tmp_path, **options)
    options["storage_options"] = store.options
    store.is_denied = lambda request: request["REQUEST_METHOD"] in ("PUT", "POST")
    message = get_error_message(
        model.predict_to_parquet, f"{bucket}/data", f"{bucket}/other", **options
    )
    assert "Cannot write" in message and "is not allowed" in message
    store.is_denied = lambda request: request.get("HTTP_RANGE", "").startswith("bytes=4-")
    assert "/part as Parquet" in get_error_message(tb.train, f"{bucket}/data", "label", **options)
    logs = client.get_worker_logs()
    assert "is not allowed" in str(logs)
    # The dashboard displays this log.
    tasks = client.run_on_scheduler(lambda dask_scheduler: str(dask_scheduler.transition_log))
    assert_no_credentials(logs, tasks, client.get_scheduler_logs(), client.get_events())


def test_failures_are_explained_without_credentials(store, bucket):
    train = functools.partial(
        get_error_message, tb.train, label="label", storage_options=store.options
    )
    assert "no Parquet files" in train(f"{bucket}/absent")
    assert "in storage_options" in train(bucket.replace("//", f"//{KEY}:{SECRET}@"))
    assert "'sercet'" in train(bucket, storage_options={**store.options, "sercet": SECRET})
    store.is_denied = lambda request: True
    # The fsspec version decides whether a HEAD request, which has no error body, is denied first.
    assert re.search("/data: (Forbidden|.* is not allowed)", train(f"{bucket}/data"))


def list_keys(store, bucket):
    store.filesystem.invalidate_cache()
    return sorted(key.partition("/")[2] for key in store.filesystem.find(bucket))


@pytest.fixture(scope="module")
def model():
    return tb.train(TABLE, "label", objective="binary:logistic", device="cpu", **SMALL_PARAMS)


@pytest.mark.parametrize("url", ["s3://misspelt", "s3://misspelt/scores/today"])
def test_output_to_a_missing_bucket_is_rejected_and_creates_none(store, bucket, model, url):
    message = get_error_message(model.predict_to_parquet, TABLE, url, storage_options=store.options)
    assert url in message and "bucket does not exist" in message
    assert "misspelt" not in store.filesystem.ls("", refresh=True)


@pytest.mark.parametrize("case", ["directory marker", "bucket root", "prefix policy", "wildcard"])
def test_output_to_an_empty_prefix_is_accepted(store, bucket, model, case):
    store.filesystem.mkdir(name := uuid.uuid4().hex)
    prefix = {"bucket root": "", "wildcard": "out[1]/"}.get(case, "out/")
    expected = [f"{prefix}{n}" for n in ("_SUCCESS", *(f"part-{i:08d}.parquet" for i in (0, 1)))]
    if case == "directory marker":
        store.filesystem.call_s3("put_object", Bucket=name, Key=prefix, Body=b"")
        expected.insert(0, prefix)
    if case == "prefix policy":
        store.is_denied = lambda request: (
            "out/" not in request["PATH_INFO"] and "prefix=out" not in request["QUERY_STRING"]
        )
    model.predict_to_parquet(TABLE, f"s3://{name}/{prefix}", storage_options=store.options)
    store.is_denied = None
    listing = store.filesystem.call_s3("list_objects_v2", Bucket=name)["Contents"]
    assert [entry["Key"] for entry in listing] == expected


@settings(max_examples=8)
@given(line_count=st.integers(0, 400))
def test_a_client_paused_at_any_line_neither_blocks_nor_alters_a_rerun(store, line_count):
    def read_rows():
        try:
            store.filesystem.invalidate_cache()
            return pq.read_table(f"{name}/out", filesystem=store.filesystem)["row"].to_pylist()
        except (OSError, KeyError, pa.ArrowInvalid):
            return []

    store.is_denied = None
    store.filesystem.mkdir(name := uuid.uuid4().hex)
    write = functools.partial(write_parts, f"s3://{name}/out", storage_options=store.options)
    with pause_at_line(functools.partial(write, [0, 1, 2]), line_count):
        assert read_rows() in ([], [0, 1, 2])
        expected = [0, 1, 2] if "out/_SUCCESS" in list_keys(store, name) else [7, 8]
        if expected == [7, 8]:
            write(expected)
    assert read_rows() == expected
    parts = [f"out/part-{index:08d}.parquet" for index in range(len(expected))]
    assert list_keys(store, name) == ["out/_SUCCESS", *parts]


def test_a_stale_workers_upload_is_outside_the_output_and_is_deleted(store, bucket):
    with open_output(f"{bucket}/out", store.options) as transaction:
        stale_file = transaction.staging.create_file(0)
        stale_path = stale_file.__enter__()
        transaction.commit([stage_part(transaction.staging, 0, 5)])
    expected = list_keys(store, bucket)
    store.filesystem.pipe(stale_path, b"late")
    assert list_keys(store, f"{bucket}/out") == ["out/_SUCCESS", "out/part-00000000.parquet"]
    with pytest.raises(tb.TallyboostError, match="Cannot find"):
        stale_file.__exit__(None, None, None)
    assert list_keys(store, bucket) == expected


def test_a_later_job_sees_new_and_changed_files(store, bucket):
    train = functools.partial(tb.train, f"{bucket}/data", "label", storage_options=store.options)
    assert train(**SMALL_PARAMS).report["rows_per_worker"] == [12_000]
    for day in (2, 3):
        upload_table(store, f"{bucket}/data/day={day}/part", TABLE[:500].drop_columns("day"))
    assert train(**SMALL_PARAMS).report["rows_per_worker"] == [9000]


@pytest.mark.parametrize(
    ("group_rows", "max_requests"), [(1000, 12), (200_000, 20)], ids=["short", "long"]
)
def test_request_count_and_fetched_bytes_are_bounded(store, bucket, group_rows, max_requests):
    table = make_table(200_000, 8)
    options = {"row_group_size": group_rows, "data_page_size": 1000, "write_batch_size": 250}
    size = upload_table(store, f"{bucket}/pages", table, use_dictionary=False, **options)
    (fragment,) = open_data_source(f"{bucket}/pages", store.options).fragments
    store.range_sizes.clear()
    batches = fragment.read_batches(ScanOptions(table.column_names), 20_000)
    assert sum(len(batch["f0"]) for batch in batches) == 200_000
    assert len(store.range_sizes) <= max_requests and sum(store.range_sizes) < 1.05 * size
    store.range_sizes.clear()
    batches = fragment.read_batches(ScanOptions(["f0"]), 20_000)
    assert sum(len(batch["f0"]) for batch in batches) == 200_000
    assert sum(store.range_sizes) < size / 4


def test_cached_blocks_are_freed_when_the_file_is_closed(store, bucket):
    upload_table(store, f"{bucket}/long", make_table(300_000), use_dictionary=False)  # 7 MB
    (fragment,) = open_data_source(f"{bucket}/long", store.options).fragments
    gc.disable()
    tracemalloc.start()
    try:
        assert len(list(fragment.read_batches(ScanOptions(["f0", "f2", "f4"]), 50_000))) == 6
        traces = tracemalloc.take_snapshot().statistics("filename")
        assert sum(trace.size for trace in traces if "aio" in str(trace.traceback)) < 1 << 21
    finally:
        tracemalloc.stop()
        gc.enable()


class RangeRequestHandler(http.server.BaseHTTPRequestHandler):
    """Serves one file to requests that have the credentials and the signature."""

    def do_HEAD(self):
        allowed = TOKEN in self.path and "Authorization" in self.headers
        byte_range = self.headers.get("Range", "bytes=0-999999999").removeprefix("bytes=")
        first, last = map(int, byte_range.split("-"))
        body = self.server.body[first : last + 1] if allowed else b""
        self.send_response(403 if not allowed else 206 if "Range" in self.headers else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *args):
        pass


def test_a_signed_url_is_read_and_redacted(tmp_path):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), RangeRequestHandler)
    server.body = next(write_parquet_files(TABLE, tmp_path / "data", 1).iterdir()).read_bytes()
    with run_server(server) as address:
        url = f"http://me:{KEY}@{address}/rows?from=a/b&signature={TOKEN}"
        model = tb.train(url, "label", **SMALL_PARAMS)
        assert serialize_model(model) == serialize_model(tb.train(TABLE, "label", **SMALL_PARAMS))
        assert f"missing from http://{address}/rows." in get_error_message(tb.train, url, "clicks")
        assert f"{address}/rows" in get_error_message(
            tb.train, url.replace(TOKEN, "stale"), "label"
        )
        server.body = server.body[:-9]
        assert f"Cannot read http://{address}/rows as" in get_error_message(tb.train, url, "label")
