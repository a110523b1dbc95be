"""`n_jobs` limits prediction, and process-wide settings are restored afterwards."""

import os

import dask.dataframe as dd
import numba
import numpy as np
import pyarrow as pa
import pytest
from support import make_table, to_feature_matrix, write_parquet_files

import tallyboost as tb
from tallyboost.cli import main as cli
from tallyboost.devices.cpu.device import CpuDevice
from tallyboost.io.encoder import BatchEncoder
from tallyboost.process_settings import override_arrow_threads, set_environment_default

TABLE = make_table(9000)
OPTIONS = {"objective": "binary:logistic", "n_estimators": 2, "device": "cpu"}


@pytest.fixture(autouse=True)
def restore_arrow_threads():
    thread_count = pa.cpu_count()
    yield
    pa.set_cpu_count(thread_count)


@pytest.fixture(scope="module")
def model():
    return tb.train(TABLE, "label", **OPTIONS)


@pytest.mark.parametrize("thread_count", [1, 77])
def test_jobs_restore_the_arrow_thread_count(model, tmp_path, thread_count):
    data = write_parquet_files(TABLE, tmp_path / "data")
    pa.set_cpu_count(thread_count)
    for call in (
        lambda: tb.train(data, "label", **OPTIONS),
        lambda: tb.train(data, "label", learner="linear", objective="binary:logistic", epochs=1),
        lambda: model.predict(data),
        lambda: model.encode(data),
        lambda: model.evaluate(data),
        lambda: model.predict_to_parquet(data, tmp_path / "output", keep="f0"),
    ):
        call()
        assert pa.cpu_count() == thread_count


def test_a_failed_job_restores_the_count_while_its_traceback_is_alive(model):
    pa.set_cpu_count(77)
    with pytest.raises(tb.TallyboostError, match="label") as failure:
        model.evaluate(TABLE.set_column(6, "label", [[None] + [1] * 8999]))
    assert pa.cpu_count() == 77 and failure.tb


def test_overlapping_overrides_restore_the_original_after_the_last():
    pa.set_cpu_count(2)
    first, second = override_arrow_threads(5), override_arrow_threads(3)
    first.__enter__()
    second.__enter__()
    assert pa.cpu_count() == 5
    first.__exit__(None, None, None)
    assert pa.cpu_count() == 3
    second.__exit__(None, None, None)
    assert pa.cpu_count() == 2


def test_a_count_that_the_application_sets_during_a_read_is_kept():
    with override_arrow_threads(5):
        pa.set_cpu_count(4)
    assert pa.cpu_count() == 4


@pytest.mark.parametrize("original", [None, "1"])
def test_an_environment_default_is_temporary_and_does_not_override_the_user(monkeypatch, original):
    name = "TALLYBOOST_TEST_VARIABLE"
    if original:
        monkeypatch.setenv(name, original)
    with set_environment_default(name, "8"):
        with set_environment_default(name, "8"):
            pass
        assert os.environ[name] == (original or "8")
    assert os.environ.get(name) == original


@pytest.mark.parametrize("n_jobs", [1, -1])
def test_n_jobs_limits_kernels_and_reading(model, tmp_path, monkeypatch, n_jobs):
    data, expected = write_parquet_files(TABLE, tmp_path / "data"), model.predict(TABLE)
    model.save(model_path := tmp_path / "model.json")
    thread_counts, run, encode = set(), CpuDevice.run_kernel, BatchEncoder.encode

    def record_run(device, *args, **options):
        thread_counts.add(device.thread_count)
        return run(device, *args, **options)

    def record_encode(*args):
        thread_counts.add(pa.cpu_count())
        return encode(*args)

    monkeypatch.setattr(CpuDevice, "run_kernel", record_run)
    monkeypatch.setattr(BatchEncoder, "encode", record_encode)
    pa.set_cpu_count(77)
    for source in (data, TABLE, to_feature_matrix(TABLE)):
        np.testing.assert_array_equal(model.predict(source, n_jobs=n_jobs), expected)
    lazy = model.predict(dd.from_pandas(TABLE.to_pandas(), npartitions=2), n_jobs=n_jobs)
    np.testing.assert_array_equal(lazy.compute(), expected)
    model.evaluate(data, n_jobs=n_jobs, device="cpu")
    model.predict_to_parquet(data, tmp_path / "output", n_jobs=n_jobs, device="cpu")
    options = [f"--n-jobs={n_jobs}", "--device=cpu"]
    assert cli.main(["evaluate", str(model_path), str(data), *options]) == 0
    assert thread_counts == {1 if n_jobs == 1 else numba.config.NUMBA_NUM_THREADS}


def test_a_worker_keeps_its_environment_and_arrow_thread_count(clusters, model):
    def get_settings():
        return os.environ.get("GOMP_SPINCOUNT"), pa.cpu_count()

    expected = os.environ.get("GOMP_SPINCOUNT"), 1
    model.evaluate(TABLE, client=clusters(2), device="cpu", n_jobs=2)
    assert set(clusters(2).run(get_settings).values()) == {expected}


def test_an_invalid_n_jobs_is_rejected(model):
    with pytest.raises(tb.TallyboostError, match="n_jobs must be"):
        model.predict(TABLE, n_jobs="all")
