"""Real-world inputs produce the same model as a clean file, or an error that names the cause."""

import datetime
import decimal
import shutil

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import make_table, serialize_model, write_parquet_files

import tallyboost as tb

TABLE = make_table(3000, missing=0.1)
SMALL_PARAMS = {"n_estimators": 3, "max_depth": 3}
EXACT_FIT_PARAMS = {
    "n_estimators": 1,
    "learning_rate": 1,
    "reg_lambda": 0,
    "objective": "reg:squarederror",
}
INTEGERS = [0, 1, 2, None]
COLUMNS = {
    "large int64": pa.array([2**62, 2**62 + 1, 2**62 + 2, None]),
    "lowest int64": pa.array([-(2**63), -(2**63) + 1, 2**63 - 1, None]),
    "uint64": pa.array([0, 2**63, 2**63 + 1, None], pa.uint64()),
    "int8": pa.array(INTEGERS, pa.int8()),
    "bool": pa.array([False, True, None]),
    "close float64": pa.array([1.0, 1 + 1e-15, 1 + 2e-15, None]),
    "float16": pa.array(np.array([0, 1, 2, np.nan], np.float16)),
    "infinite": pa.array([-np.inf, 0, np.inf, np.nan], pa.float32()),
    "decimal": pa.array([*map(decimal.Decimal, ["1.01", "1.02", "1.03"]), None]),
    "seconds": pa.array([1_700_000_000 + n for n in range(3)] + [None], pa.timestamp("s")),
    "zoned": pa.array([10**18, 10**18 + 1000, None], pa.timestamp("ns", "Asia/Tokyo")),
    "date": pa.array([datetime.date(1, 1, 1), datetime.date(9999, 1, 1), None]),
    "duration": pa.array(INTEGERS, pa.duration("ns")),
    "time": pa.array(INTEGERS, pa.time32("ms")),
}


def train_serialized(data, **options):
    return serialize_model(tb.train(data, "label", **SMALL_PARAMS, **options))


@pytest.mark.parametrize("name", COLUMNS)
def test_distinct_values_of_every_type_stay_distinct(device_type, tmp_path, name):
    labels = np.arange(400) % len(COLUMNS[name])
    table = pa.table({"price[usd]:x.y": COLUMNS[name].take(labels), "label": labels})
    data = write_parquet_files(table, tmp_path / "data")
    tb.train(data, "label", device=device_type, **EXACT_FIT_PARAMS).save(tmp_path / "model.json")
    model = tb.load(tmp_path / "model.json")
    for source in (data, table):
        np.testing.assert_allclose(model.predict(source, device=device_type), labels, atol=1e-3)


def test_predictions_depend_on_values_not_stored_types():
    numbers = np.arange(400) % 4
    instants = pa.array(numbers * 86_400, pa.timestamp("s"))
    for column, others in [
        (numbers, [numbers + 0.5, numbers.astype(np.uint64), numbers.astype(np.float32)]),
        (numbers.astype(np.uint64), [numbers, numbers + 0.5]),
        (numbers.astype(np.float32), [numbers, numbers.astype(float)]),
        (instants, [instants.cast(pa.timestamp("ns", "UTC")), instants.cast(pa.date32())]),
    ]:
        model = tb.train(pa.table({"x": column, "label": numbers}), "label", **EXACT_FIT_PARAMS)
        for other in others:
            np.testing.assert_allclose(model.predict(pa.table({"x": other})), numbers, atol=1e-3)
    with pytest.raises(tb.TallyboostError, match=r"'x' .* has type int64, but had type timestamp"):
        model.predict(pa.table({"x": numbers}))


def test_every_source_type_produces_the_same_model(device_type, tmp_path):
    data = write_parquet_files(TABLE, tmp_path / "odd [name]")
    zstd_data = write_parquet_files(TABLE, tmp_path / "plain", [0, 1, 2000], compression="zstd")
    sources = [
        data,
        f"{data}/",
        f"{zstd_data}/*.parquet",
        f"file://{zstd_data}",
        sorted(data.iterdir()),
    ]
    sources += [TABLE.to_pandas(), TABLE.to_pandas(types_mapper=pd.ArrowDtype)]
    expected = train_serialized(TABLE, device=device_type)
    assert {train_serialized(source, device=device_type) for source in sources} == {expected}


def test_polars_frames_and_other_filesystems():
    with fsspec.open("memory://inputs/part", "wb") as file:
        pq.write_table(TABLE, file)
    frame = pytest.importorskip("polars").from_arrow(TABLE)
    assert train_serialized(frame) == train_serialized("memory://inputs") == train_serialized(TABLE)


def test_archive_and_cache_filesystems_are_read(tmp_path):
    data = write_parquet_files(TABLE, tmp_path / "data")
    archive = shutil.make_archive(tmp_path / "rows", "zip", data)
    options = {"simplecache": {"cache_storage": str(tmp_path / "cache")}}
    cached = train_serialized(f"simplecache::file://{data}", storage_options=options)
    assert cached == train_serialized(f"zip://*.parquet::{archive}") == train_serialized(TABLE)


def test_files_with_compatible_schemas_produce_the_same_model(device_type, tmp_path):
    clean = TABLE.append_column("count", [[None] * 1000 + [n % 7 for n in range(2000)]])
    first, second, third = (clean.slice(start, 1000) for start in (0, 1000, 2000))
    pq.write_table(first.set_column(7, "count", pa.nulls(1000)), tmp_path / "a")
    second = second.set_column(7, "count", second["count"].cast("int32"))
    pq.write_table(second.select(second.column_names[::-1]), tmp_path / "b.parquet")
    third.to_pandas().set_index(np.arange(1000)[::-1] ** 2).to_parquet(tmp_path / "c.parquet")
    pq.write_table(pa.table({"other": pa.array([], pa.int8())}), tmp_path / "d.parquet")
    (tmp_path / "_temporary").mkdir()
    for marker in ("_SUCCESS", ".a.crc", "_temporary/part"):
        (tmp_path / marker).write_text("not Parquet")
    assert train_serialized(tmp_path, device=device_type) == train_serialized(
        clean, device=device_type
    )


def test_partition_directories_are_columns(device_type, tmp_path):
    table = TABLE.append_column("day", [np.arange(3000) // 1000])
    table = table.set_column(
        6, "label", [table["label"].to_numpy() + 5.5 * table["day"].to_numpy()]
    )
    pq.write_to_dataset(table, tmp_path, partition_cols=["day"], preserve_order=True)
    assert train_serialized(tmp_path, device=device_type) == train_serialized(
        table, device=device_type
    )


def test_columns_are_matched_by_name():
    model = tb.train(TABLE, "label", **SMALL_PARAMS)
    shuffled = TABLE.select(TABLE.column_names[::-1]).append_column("note", [["text"] * 3000])
    np.testing.assert_array_equal(model.predict(shuffled), model.predict(TABLE))
    assert model.predict(TABLE.slice(0, 0)).shape == (0,)
    with pytest.raises(tb.TallyboostError, match="'f3' is missing"):
        model.predict(TABLE.drop_columns("f3"))


def replace_column(name, values):
    return TABLE.drop_columns([name] if name in TABLE.column_names else []).append_column(
        name, [np.resize(np.array(values), 3000).tolist()]
    )


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (replace_column("label", [0, None]), {}, "'label' of .*part-000.* null"),
        (replace_column("label", [0, np.inf]), {}, "infinite"),
        (
            replace_column("label", ["yes", "no"]),
            {"objective": "reg:gamma"},
            "'label' .* must contain numbers",
        ),
        (replace_column("label", ["yes", None]), {}, "'label' of .*part-000.* null"),
        (replace_column("label", ["yes"]), {}, "two or more"),
        (
            replace_column("label", [0, 0.5, 2]),
            {"objective": "multi:softprob"},
            "part-00.* contains 0.5",
        ),
        (
            replace_column("label", [0, 1]),
            {"objective": "reg:gamma"},
            "above 0.*part-00.* contains 0",
        ),
        (
            replace_column("label", [0, 1, 2]),
            {"objective": "binary:logistic"},
            "two classes.*part-00.* has 3",
        ),
        (replace_column("label", [0, 0.5]), {"group": "f0"}, "null query id"),
        (
            replace_column("q", [1]),
            {"group": "q", "valid": replace_column("q", [None])},
            "null query id",
        ),
        (replace_column("label", [0, 1.5]), {"eval_metric": "logloss"}, "needs probabilities"),
        (replace_column("label", [-3e38, 3e38, 3e38]), {"base_score": -1e38}, "overflowed"),
        (replace_column("w", [1, -2]), {"weight": "w"}, "'w' of .* negative weight, -2"),
        (replace_column("w", [0]), {"weight": "w"}, "weight 0"),
        (replace_column("list", [[1, 2]]).slice(0, 0), {}, "no rows"),
        (
            replace_column("city", ["Oslo"]),
            {"monotone_constraints": {"city": 1}},
            "'city', which is categorical",
        ),
        (TABLE, {"monotone_constraints": {"f9": 1}}, "'f9', which is not a feature"),
        (TABLE, {"monotone_constraints": (1, 2)}, "1, 0 or -1"),
        (TABLE, {"interaction_constraints": ["f0", "f1"]}, "list of lists"),
        (TABLE, {"categorical": ["f9"]}, "categorical names 'f9'"),
        (
            TABLE,
            {"objective": "multi:softprob", "valid": replace_column("label", [0, 7])},
            "contains 7",
        ),
        (TABLE, {"host_memory": "lots"}, "size such as"),
        (TABLE, {"weight": "f_0"}, "Did you mean 'f0'"),
        (TABLE, {"weight": "label"}, "more than one role"),
        (TABLE, {"features": ["f0", "label"]}, "cannot also be a feature"),
        (TABLE, {"exclude": ["f9"]}, "not a column"),
        (TABLE, {"max_dpeth": 3}, "Did you mean 'max_depth'"),
        (TABLE, {"eta": 0.3}, "Did you mean 'learning_rate'"),
        (TABLE, {"max_depth": 0}, "max_leaves must be"),
        (TABLE, {"max_depth": 2.5}, "must be an integer"),
        (TABLE, {"learning_rate": float("nan")}, "learning_rate must be"),
        (TABLE, {"objective": "rank:ndcg"}, "needs a group"),
        (TABLE, {"eval_metric": "ndcg@3"}, "needs a group"),
        (TABLE, {"eval_metric": "rsme"}, "Did you mean 'rmse'"),
        (TABLE, {"early_stopping_rounds": 3}, "needs a validation set"),
        (TABLE, {"base_score": 2}, "must be a probability"),
        (TABLE, {"valid": TABLE.drop_columns("f1")}, "'f1' is missing"),
        (
            replace_column("label", [1, 2]),
            {"objective": "binary:logistic", "valid": replace_column("label", [1, 3])},
            "classes are 1, 2.* contains 3",
        ),
    ],
)
def test_invalid_inputs_raise_descriptive_errors(tmp_path, table, options, message):
    with pytest.raises(tb.TallyboostError, match=message):
        tb.train(write_parquet_files(table, tmp_path / "data"), "label", **options)


def test_unreadable_and_ambiguous_files_are_named(tmp_path):
    def assert_rejected(source, message):
        with pytest.raises(tb.TallyboostError, match=message):
            tb.train(source, "label")

    data = write_parquet_files(TABLE, tmp_path / "data")
    assert_rejected(tmp_path / "absent", "no Parquet files at .*absent")
    assert_rejected(np.zeros((3, 3)), "Cannot use a ndarray")
    for table, message in [
        (TABLE.drop_columns("f2"), "'f2' is missing from .*z.parquet"),
        (
            replace_column("f2", ["a"]),
            "'f2' has type float32 in .*part-000.* but text in .*z.parquet",
        ),
        (TABLE.append_column("f2", TABLE["f2"]), "z.parquet has 2 columns named 'f2'"),
    ]:
        pq.write_table(table, data / "z.parquet")
        assert_rejected(data, message)
    (data / "z.parquet").write_bytes((data / "part-000.parquet").read_bytes()[:-20])
    assert_rejected(data, "Cannot read .*z.parquet")
    TABLE.to_pandas().to_csv(tmp_path / "rows.csv")
    assert_rejected(tmp_path / "rows.csv", "rows.csv.*pandas.read_csv")


def test_cuda_never_falls_back(monkeypatch):
    monkeypatch.setattr("tallyboost.devices.get_gpu_error", lambda: "there is none")
    with pytest.raises(tb.TallyboostError, match=r"needs a GPU.*there is none"):
        tb.train(TABLE, "label", device="cuda")


def test_a_downcast_to_float32_keeps_the_predictions(device_type):
    integers = np.arange(4000) % 100 - 50
    table = pa.table({"x": integers / 100, "label": integers * 1.5})
    model = tb.train(table, "label", max_depth=10, device=device_type, **EXACT_FIT_PARAMS)
    np.testing.assert_allclose(model.predict(table), integers * 1.5, atol=0.01)
    narrow = pa.table({"x": table["x"].cast("float32")})
    np.testing.assert_array_equal(model.predict(narrow), model.predict(table))


def test_listing_follows_links_and_skips_hidden_directories(tmp_path):
    for index, directory in enumerate(["data/a", "elsewhere", "data/_temporary", "data/.hidden"]):
        write_parquet_files(TABLE.slice(1000 * min(index, 2), 1000), tmp_path / directory, 1)
    (tmp_path / "data/b").symlink_to(tmp_path / "elsewhere")
    for source in ("data", "data/*", "data/*/*.parquet", "data/**/*.parquet", "data/**"):
        assert train_serialized(tmp_path / source) == train_serialized(TABLE.slice(0, 2000))
    for target, message in [
        (tmp_path / "gone", "data/c"),
        (tmp_path / "data", "link to an ancestor"),
    ]:
        (tmp_path / "data/c").symlink_to(target)
        with pytest.raises(tb.TallyboostError, match=message):
            train_serialized(tmp_path / "data")
        (tmp_path / "data/c").unlink()


@pytest.mark.parametrize(
    "values", [[False, True], [-0.5, 2.0], [datetime.date(2020, 1, 1), datetime.date(2020, 1, 2)]]
)
def test_partition_columns_keep_their_type(tmp_path, values):
    frame = pd.DataFrame({"x": 0.0, "key": values * 50, "label": [0, 9.0] * 50})
    frame.to_parquet(tmp_path, partition_cols=["key"])
    model = tb.train(tmp_path, "label", **EXACT_FIT_PARAMS)
    np.testing.assert_allclose(model.predict(frame), frame.label, atol=1e-3)
    directory = max(tmp_path.iterdir())
    np.testing.assert_allclose(model.predict(directory), 9, atol=1e-3)
    assert tb.train(directory, "label", **EXACT_FIT_PARAMS).features == ["x"]


def test_distinct_query_ids_stay_distinct(tmp_path):
    polars = pytest.importorskip("polars")
    ids = np.arange(3000) % 100
    long = pa.array([decimal.Decimal(10**19 + int(n)) for n in ids], pa.decimal128(20, 0))
    categorical = polars.from_arrow(replace_column("q", ids.astype(str))).cast(
        {"q": polars.Categorical}
    )
    for data in (TABLE.append_column("q", long), categorical):
        assert tb.train(data, "label", group="q", **SMALL_PARAMS).report["queries"] == 100
    for name in ("007", "7"):
        write_parquet_files(TABLE, tmp_path / f"q={name}", 1)
    assert tb.train(tmp_path, "label", group="q", **SMALL_PARAMS).report["queries"] == 2


def test_excluded_columns_may_have_unsupported_types():
    frame = TABLE.to_pandas().assign(__index_level_0__=range(3000))
    frame = frame.assign(mixed=[1, "a"] * 1500, long=np.zeros(3000, np.longdouble))
    assert train_serialized(frame, exclude=["mixed", "long"]) == train_serialized(TABLE)
    with pytest.raises(tb.TallyboostError, match="'mixed' of the frame"):
        train_serialized(frame)


def test_keep_columns_are_promoted_to_one_type(tmp_path):
    model, data = tb.train(TABLE, "label", **SMALL_PARAMS), tmp_path / "data"
    data.mkdir()
    ids = [pa.nulls(3000), pa.array(["a"] * 3000).dictionary_encode(), pa.array(["b"] * 3000)]
    for index, column in enumerate(ids):
        pq.write_table(TABLE.append_column("id", column), data / f"{index}.parquet")
    model.predict_to_parquet(data, tmp_path / "out", keep="id")
    assert pq.read_table(tmp_path / "out")["id"].to_pylist()[::3000] == [None, "a", "b"]
    pq.write_table(replace_column("id", [1]), data / "3.parquet")
    with pytest.raises(tb.TallyboostError, match="'id' differs between files"):
        model.predict_to_parquet(data, tmp_path / "other", keep="id")
