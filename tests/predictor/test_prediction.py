import itertools
import json
import math
import pickle
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import reference
from prediction_support import PREDICTION_CASES, train_case_model
from support import make_full_table, make_table, serialize_model, to_feature_matrix

import tallyboost as tb
from tallyboost.devices.kernel import KernelBinder
from tallyboost.io.source import open_data_source
from tallyboost.predictor import node_tables, shap
from tallyboost.predictor.base import OUTPUT_TYPES
from tallyboost.predictor.dispatch import read_blocks
from tallyboost.predictor.tree import TreePredictor


def get_output_types(model):
    return [output for output in OUTPUT_TYPES if output != "class" or model.classes]


@pytest.mark.parametrize("case", PREDICTION_CASES[:4])
def test_margins_equal_the_format_reference_bitwise(device_type, case):
    model, table = train_case_model(case)
    columns = {name: table[name].to_numpy() for name in model.features}
    expected, x = (
        reference.predict_from_json(json.loads(serialize_model(model)), columns),
        to_feature_matrix(table),
    )
    read_only = x.copy()
    read_only.flags.writeable = False
    strided, swapped = np.repeat(x, 2, axis=1)[:, ::2], x.astype(x.dtype.newbyteorder())
    for data in (table, x, np.asfortranarray(x), read_only, strided, swapped, x.astype(float)):
        np.testing.assert_array_equal(model.predict(data, "margin", device=device_type), expected)
    masked = np.ma.array(np.nan_to_num(x), mask=np.isnan(x))
    np.testing.assert_array_equal(model.predict(masked, "margin", device=device_type), expected)


@pytest.mark.parametrize("case", PREDICTION_CASES)
def test_leaves_and_contributions_sum_to_the_margin(device_type, case):
    model, table = train_case_model(case)
    ensemble, margins = model.ensemble, model.predict(table, "margin").reshape(len(table), -1)
    sums = np.tile(np.float32(ensemble.base_margins), (len(table), 1))
    for index, leaves in enumerate(model.predict(table, "leaf", device=device_type).T):
        assert not ensemble.trees[index].left[leaves].any()
        sums[:, index % sums.shape[1]] += ensemble.trees[index].value[leaves]
    np.testing.assert_array_equal(sums, margins)
    parts = model.predict(table, "contributions", device=device_type)
    np.testing.assert_allclose(parts.sum(axis=-1).reshape(margins.shape), margins, atol=1e-5)
    np.testing.assert_allclose(parts, model.predict(table, "contributions"), atol=2e-6)


def test_contributions_are_shapley_values():
    model, table = train_case_model("deep")
    trees, feature_count = json.loads(serialize_model(model))["trees"], len(model.features)

    def compute_expectation(tree, row, subset, node=0):
        if not (left := tree["left"][node]):
            return tree["value"][node]
        if (feature := tree["feature"][node]) not in subset:
            sides = (
                tree["cover"][n] * compute_expectation(tree, row, subset, n)
                for n in (left, left + 1)
            )
            return sum(sides) / tree["cover"][node]
        limit, value = tree["threshold"][node], row[feature]
        below = tree["missing_left"][node] if np.isnan(value) else limit is None or value < limit
        return compute_expectation(tree, row, subset, left + (not below))

    subsets = [
        s
        for size in range(feature_count + 1)
        for s in itertools.combinations(range(feature_count), size)
    ]
    for row in to_feature_matrix(table)[:3]:
        expectations = {
            frozenset(s): sum(compute_expectation(tree, row, s) for tree in trees) for s in subsets
        }
        values = np.zeros(feature_count)
        for subset, feature in itertools.product(expectations, range(feature_count)):
            if feature not in subset:
                weight = 1 / (feature_count * math.comb(feature_count - 1, len(subset)))
                values[feature] += weight * (
                    expectations[subset | {feature}] - expectations[subset]
                )
        actual = model.predict(row[None], "contributions")[0]
        np.testing.assert_allclose(actual[:-1], values, atol=1e-6)


def test_wide_nodes_and_batched_contributions(device_type, monkeypatch):
    model, table = train_case_model("sets")
    expected = [model.predict(table, output) for output in ("margin", "contributions")]
    monkeypatch.setattr(node_tables, "MAX_COMPACT_NODES", 10)
    monkeypatch.setattr(shap, "SHAP_BATCH_ELEMENTS", 1)
    restored = pickle.loads(pickle.dumps(model))
    np.testing.assert_array_equal(
        restored.predict(table, "margin", device=device_type), expected[0]
    )
    actual = restored.predict(table, "contributions", device=device_type)
    np.testing.assert_allclose(actual, expected[1], atol=2e-6)


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("case", ["narrow", "double", "wide", "sets", "mixed"])
def test_cuda_traversal_in_the_python_interpreter(monkeypatch, case):
    pytest.importorskip("numba_cuda")
    from tallyboost.devices import open_device
    from tallyboost.predictor import cuda_traversal

    def launch(kernel, grid, threads, shared, *arguments):
        shared_memory = np.zeros(shared // 4, np.int32)
        cuda.shared = SimpleNamespace(array=lambda *_: shared_memory)
        function = KernelBinder(lambda function, **options: function, {}).bind_kernel(kernel, None)
        for cuda.blockIdx.x, cuda.threadIdx.x in np.ndindex(grid[0], threads):
            function(*arguments)

    cuda = SimpleNamespace(blockIdx=SimpleNamespace(), threadIdx=SimpleNamespace())
    monkeypatch.setattr(cuda_traversal, "cuda", cuda)
    model, table = train_case_model(case)
    with open_device("cpu") as device:
        (block,) = read_blocks(device, model.ensemble.input_schema, open_data_source(table[:30]))
        gpu = SimpleNamespace(
            device_type="cuda",
            is_simt=True,
            xp=np,
            launch_kernel=launch,
            run_kernel=device.run_kernel,
        )
        actual = TreePredictor(gpu, model.ensemble).predict(block, "margin")
    np.testing.assert_array_equal(actual, model.predict(table[:30], "margin"))


@pytest.mark.parametrize("case", ["narrow", "double", "sets", "mixed"])
def test_dict_rows_and_empty_table(device_type, case):
    model, table = train_case_model(case)
    for output in get_output_types(model):
        expected = model.predict(table[:12], output, device=device_type)
        rows = [model.predict(row, output, device=device_type) for row in table[:12].to_pylist()]
        np.testing.assert_allclose(
            np.concatenate(rows), expected, atol=1e-7 * (output == OUTPUT_TYPES[-1])
        )
        assert model.predict(table[:0], output, device=device_type).shape == (
            0,
            *expected.shape[1:],
        )


def test_arrays_and_dicts_preserve_column_precision():
    steps = np.arange(600) % 6
    timestamps = pa.array(10**9 + steps // 3, pa.timestamp("s"))
    table = pa.table({"id": 2**60 + steps % 3, "x": np.float32(steps // 3), "label": steps * 1.5})
    model = tb.train(table, "label", device="cpu", n_estimators=30)
    x = np.column_stack([table["id"], steps // 3])
    np.testing.assert_array_equal(model.predict(x), model.predict(table))
    np.testing.assert_array_equal(model.predict(x.astype(object)), model.predict(table))
    table = table.set_column(1, "when", timestamps)
    model = tb.train(table, "label", device="cpu", n_estimators=30)
    actual = [model.predict(row)[0] for row in table[:6].to_pylist()]
    assert actual == sorted(set(actual)) == model.predict(table[:6]).tolist()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_array_matches_table_near_every_threshold(device_type, dtype):
    rng, max_float32 = np.random.default_rng(0), np.finfo("f4").max
    values_by_name = {
        "single": np.float32([-np.inf, -max_float32, -0.1, 0, 1e-45, 0.3, max_float32, np.inf]),
        "double": np.array([-np.inf, -1e300, -0.1, 0, 1e-300, 1 + 1e-12, 1e300, np.inf]),
        "signed": np.array([-(2**40), -(2**24) - 1, -1, 0, 1, 2**24 + 1, 2**24 + 2, 2**40]),
        "unsigned": np.arange(8, dtype=np.uint64),
    }
    indices = rng.integers(0, 9, (4, 4000))
    columns = [
        pa.array(v[p % 8], mask=p == 8)
        for v, p in zip(values_by_name.values(), indices, strict=True)
    ]
    table = pa.table([*columns, np.sin(indices * 3.0).sum(axis=0)], [*values_by_name, "label"])
    model = tb.train(table, "label", n_estimators=20, device="cpu")
    with np.errstate(over="ignore", invalid="ignore"):
        values = np.concatenate([*values_by_name.values(), [np.nan]])
        below = np.nextafter(values.astype("f4"), -np.inf)
        values = np.concatenate([values, (values + below) / 2, [2.0**128 - 2.0**103]]).astype(dtype)
        values = np.concatenate(
            [values, np.nextafter(values, np.inf), np.nextafter(values, -np.inf)]
        )
    x = rng.choice(values, (20_000, 4))
    expected = model.predict(pa.table(list(x.T), list(values_by_name)), "leaf")
    np.testing.assert_array_equal(model.predict(x, "leaf", device=device_type), expected)


def test_single_row_frame_matches_batch_prediction():
    steps = np.arange(400) % 4
    table = train_case_model("mixed")[1][:400].set_column(5, "label", [steps * 1.5])
    frame = table.append_column("wait", pa.array(steps, pa.duration("ns"))).to_pandas()
    frame = frame.astype({"many": "category", "f0": "Float32"})
    model = tb.train(frame, "label", n_estimators=5, device="cpu")
    actual = [model.predict(frame[row : row + 1])[0] for row in range(30)]
    assert actual == model.predict(frame[:30]).tolist()
    with pytest.raises(tb.TallyboostError, match="2 columns named 'f0'"):
        model.predict(frame[:1][[*frame.columns, "f0"]])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (np.zeros(5), r"shape \(rows, 5\)"),
        (np.zeros((2, 6)), "order of model.features"),
        (np.full((2, 5), "one"), "'f0'.* holds the text"),
        (np.zeros((2, 5), complex), "'f0'"),
        ({"f0": 1.0}, "'f1' is missing"),
        ({f"f{i}": "1,5" for i in range(5)}, "'f0'.* holds the text"),
        ({f"f{i}": [1.0, 2.0] for i in range(5)}, "'f0'"),
        ({f"f{i}": 10**400 for i in range(5)}, "'f0'"),
        ({}, "'f0' is missing"),
    ],
)
def test_invalid_arrays_and_dicts_are_rejected(data, message):
    with pytest.raises(tb.TallyboostError, match=message):
        train_case_model("narrow")[0].predict(data)


def test_offset_is_in_the_bias_and_rejects_array_input():
    table = make_full_table(2000, "regression", features=2).select(["f0", "f1", "shift", "label"])
    model = tb.train(table, "label", offset="shift", n_estimators=3, device="cpu")
    sums = model.predict(table, "contributions").sum(axis=1)
    np.testing.assert_allclose(sums, model.predict(table), atol=1e-6)
    assert model.predict(table[:1].to_pylist()[0]) == model.predict(table[:1])
    with pytest.raises(tb.TallyboostError, match="offset column 'shift'"):
        model.predict(to_feature_matrix(table))


def test_every_output_lazily_and_as_parquet(tmp_path):
    model, table = train_case_model("sets")
    frame = dd.from_pandas(table.to_pandas(), npartitions=3)
    for output in OUTPUT_TYPES:
        expected, lazy = model.predict(table, output), model.predict(frame, output)
        assert (lazy.shape[1:], lazy.dtype) == (expected.shape[1:], expected.dtype)
        np.testing.assert_array_equal(lazy.compute(), expected)
        model.predict_to_parquet(table, tmp_path / output, output=output, device="cpu")
        assert pq.read_table(tmp_path / output)["prediction"].to_pylist() == expected.tolist()
    model, table = train_case_model("narrow")
    for output in get_output_types(model):
        lazy = model.predict(da.from_array(to_feature_matrix(table), (700, 2)), output)
        np.testing.assert_array_equal(lazy.compute(), model.predict(table, output))


def test_first_prediction_is_thread_safe_and_caches_are_not_pickled():
    model, table = train_case_model("narrow")
    x, before = to_feature_matrix(table), len(pickle.dumps(model.ensemble))
    restored, outputs = pickle.loads(pickle.dumps(model)), ["value", "contributions", "leaf"] * 8
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda output: restored.predict(x, output), outputs))
    for output, result in zip(outputs, results, strict=True):
        np.testing.assert_array_equal(result, model.predict(x, output))
    assert len(pickle.dumps(restored)) < 1.5 * before


def test_model_without_splits(device_type):
    table = make_table(500, task="regression")
    for params in ({"n_estimators": 0}, {"n_estimators": 2, "gamma": 1e9}):
        model = tb.train(table, "label", device="cpu", **params)
        parts = model.predict(table, "contributions", device=device_type)
        assert (
            not parts[:, :-1].any() and not model.predict(table, "leaf", device=device_type).any()
        )
        np.testing.assert_allclose(
            parts[:, -1], model.predict(table, device=device_type), atol=1e-7
        )
        assert set(model.importances().values()) == {0}


def test_dump_formats_each_split_type():
    steps = np.arange(400) % 4
    timestamps = pa.array(86_400 * (steps % 2), pa.timestamp("s"))
    table = pa.table(
        {"day\n": timestamps, "city": np.where(steps < 2, "Oslo", "Rome"), "y": steps * 1.5}
    )
    model = tb.train(table, "y", n_estimators=2, learning_rate=1, reg_lambda=0, level_l2=0)
    lines = model.dump(1).splitlines()
    assert len(lines) == 8 and lines[0] == "tree 0" and "tree 1" in model.dump()
    assert lines[1].startswith("  0: city in {'") and lines[1].endswith("(gain 900, cover 400)")
    assert lines[2].startswith("    1: 'day\\n' < 1970-01-02T00:00:00.000000 ? 3 : 4, missing")
    assert lines[3].startswith("      3: leaf ")


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["narrow", "double", "wide"])
def test_cupy_input_returns_cupy_output(case):
    import cupy

    model, table = train_case_model(case)
    x = to_feature_matrix(table)
    for output, order in itertools.product(get_output_types(model), "CF"):
        actual = model.predict(cupy.asarray(x, order=order), output)
        tolerance = 2e-6 * (output == "contributions")
        np.testing.assert_allclose(actual.get(), model.predict(x, output), atol=tolerance, rtol=0)
    np.testing.assert_array_equal(model.predict(cupy.asarray(x)[::2]).get(), model.predict(x[::2]))


@pytest.mark.parametrize("column", [[1.0, 2.0], np.ones(2)])
def test_dict_of_columns_is_rejected(column):
    model = tb.train(pa.table({"x": [1.0, 2.0], "y": [0.5, 1.5]}), "y", n_estimators=1)
    with pytest.raises(tb.TallyboostError, match="A dict is one row, so 'x'"):
        model.predict({"x": column})
