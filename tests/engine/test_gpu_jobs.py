"""End-to-end jobs on a GPU. Those that read through cuDF skip where it is not installed."""

import os

import numpy as np
import pytest
from support import make_table, serialize_model, write_parquet_files

import tallyboost as tb
from tallyboost.io import parquet_fragment

pytestmark = pytest.mark.gpu
RANKER_PARAMS = {"group": "qid", "n_estimators": 4, "max_depth": 5, "device": "cuda"}


@pytest.mark.parametrize(
    "extra_params",
    [
        {},
        {"subsample": 0.3, "sampling_method": "gradient_based", "colsample_bytree": 0.7},
        {"max_leaves": 99, "grow_policy": "lossguide", "monotone_constraints": {"f0": 1}},
    ],
)
def test_devices_give_identical_models_for_identical_gradients(extra_params):
    table = make_table(200_000, 40, "regression", missing=0.1)
    table = table.append_column("weight", [np.random.default_rng(0).lognormal(0, 3, 200_000)])
    table = table.append_column("time", [np.arange(200_000) * 10**12])
    options = {"weight": "weight", "n_estimators": 20, "max_depth": 8, "reg_alpha": 0.1}
    table = table.append_column("few", [(np.arange(200_000) % 90).astype(str)])
    table = table.append_column("many", [(np.arange(200_000) % 9001).astype(str)])
    options |= extra_params
    cpu, gpu = (tb.train(table, "label", device=device, **options) for device in ("cpu", "cuda"))
    assert gpu.report["device"] == "cuda" and serialize_model(gpu) == serialize_model(cpu)


@pytest.mark.parametrize("task", ["binary", "ranking"])
def test_both_devices_reach_the_same_quality(task):
    options = {"valid": make_table(50_000, task=task, seed=1), "n_estimators": 100}
    options |= {"group": "qid" if task == "ranking" else None}
    table = make_table(100_000, task=task)
    cpu, gpu = (tb.train(table, "label", device=device, **options) for device in ("cpu", "cuda"))
    ((metric, values),) = cpu.history["valid"].items()
    assert gpu.history["valid"][metric][-1] == pytest.approx(values[-1], rel=0.003)


def test_gpu_memory_is_released_after_each_job():
    import cupy

    table, pool = make_table(200_000), cupy.get_default_memory_pool()
    tb.train(table, "label", n_estimators=2)
    before, allocated = pool.used_bytes(), cupy.cuda.Device().mem_info[0]
    for _ in range(30):
        assert tb.train(table, "label", n_estimators=2).report["device"] == "cuda"
    assert pool.used_bytes() == before
    if "PYTEST_XDIST_WORKER" not in os.environ:  # other tests would share the GPU
        assert allocated - cupy.cuda.Device().mem_info[0] < 32 << 20


def test_cudf_frames_train_and_predict_on_the_gpu():
    cudf = pytest.importorskip("cudf")
    table = make_table(30_000, task="ranking", missing=0.1)
    table = table.append_column("count", [[None, 1, 2] * 10_000])
    table = table.append_column("town", [[None, "Ely", "York"] * 10_000])
    table = table.set_column(6, "qid", table["qid"].cast("string"))
    frame = cudf.DataFrame.from_arrow(table)
    model = tb.train(frame, "label", **RANKER_PARAMS)
    assert serialize_model(model) == serialize_model(tb.train(table, "label", **RANKER_PARAMS))
    np.testing.assert_array_equal(model.predict(frame).get(), model.predict(table))


@pytest.mark.parametrize("has_custom_allocator", [False, True])
def test_cudf_uses_a_pool_and_preserves_a_custom_allocator(
    tmp_path, monkeypatch, has_custom_allocator
):
    mr = pytest.importorskip("rmm.mr")
    table, observed, read = make_table(30_000), set(), parquet_fragment.read_with_cudf
    data, default = write_parquet_files(table, tmp_path / "data"), mr.get_current_device_resource()
    resource = mr.StatisticsResourceAdaptor(default) if has_custom_allocator else default

    def record_allocator(*arguments):
        observed.add(type(mr.get_current_device_resource()))
        return read(*arguments)

    def fit(source):
        options = {"n_estimators": 2, "device": "cuda", "gpu_memory": "9GB", "host_memory": "9GB"}
        return serialize_model(tb.train(source, "label", **options))

    monkeypatch.setattr(parquet_fragment, "read_with_cudf", record_allocator)
    mr.set_current_device_resource(resource)
    try:
        expected = fit(table)
        assert fit(data) == expected
        assert observed == {
            type(resource) if has_custom_allocator else mr.CudaAsyncViewMemoryResource
        }
        assert mr.get_current_device_resource() is resource
        monkeypatch.setattr(parquet_fragment, "read_with_cudf", lambda *_: 1 / 0)
        with pytest.raises(tb.TallyboostError, match="Cannot read"):
            fit(data)
        assert mr.get_current_device_resource() is resource
    finally:
        mr.set_current_device_resource(default)
