import json
import warnings

import numpy as np
import pyarrow as pa
import pytest
import treelite
import xgboost
from prediction_support import PREDICTION_CASES, train_case_model
from support import make_full_table, to_feature_matrix

import tallyboost as tb
from tallyboost.cli.main import main
from tallyboost.model.inspection import IMPORTANCE_TYPES
from tallyboost.objectives.registry import list_objectives

pytestmark = pytest.mark.filterwarnings("ignore:The export needs", "ignore:XGBoost rounds")
FAST_PARAMS = {"n_estimators": 4, "max_depth": 4, "learning_rate": 0.4, "device": "cpu"}


def export_booster(model, tmp_path, file_name="xgboost.json", **options):
    model.export(tmp_path / file_name, **options)
    return xgboost.Booster(model_file=tmp_path / file_name)


def check_exports(model, table, tmp_path):
    ubjson_booster, _ = check_file_format(model, table, tmp_path, "xgboost.ubj")
    booster, data = check_file_format(model, table, tmp_path, "xgboost.json")
    assert ubjson_booster.save_raw() == booster.save_raw()
    return booster, data


def check_file_format(model, table, tmp_path, file_name):
    booster, encoded = export_booster(model, tmp_path, file_name), model.encode(table)
    expected, data = model.predict(table), xgboost.DMatrix(encoded)
    np.testing.assert_allclose(booster.predict(data), expected, rtol=1e-5, atol=1e-6)
    margins = booster.predict(data, output_margin=True)
    np.testing.assert_allclose(margins, model.predict(table, "margin"), rtol=1e-5, atol=1e-5)
    if model.ensemble.trees:
        leaves = booster.predict(data, pred_leaf=True).reshape(len(table), -1)
        np.testing.assert_array_equal(leaves, model.predict(table, "leaf"))
    loaded = treelite.frontend.load_xgboost_model(tmp_path / file_name)
    actual = treelite.gtil.predict(loaded, np.column_stack(encoded.columns))
    np.testing.assert_allclose(actual.reshape(expected.shape), expected, rtol=1e-5, atol=1e-6)
    return booster, data


def compute_squared_error(labels, margins):
    return margins - (labels if margins.ndim == 1 else labels[:, None]), np.ones_like(margins)


@pytest.mark.parametrize("objective", [*list_objectives("trees"), "custom", "custom classes"])
def test_every_objective_with_missing_values_and_categories(tmp_path, objective):
    binary = "logistic" in objective or objective == "rank:map"
    table = make_full_table(2000, "ranking", features=3).drop_columns(["weight", "shift", "slot"])
    relevance = table["label"].to_numpy()
    table = table.set_column(4, "label", [(relevance > 0) * 1 if binary else relevance + 1])
    options = {"objective": compute_squared_error if "custom" in objective else objective}
    options |= {"num_class": 4} if objective == "custom classes" else {}
    model = tb.train(table, "label", group="qid", **options, **FAST_PARAMS)
    unseen = make_full_table(500, "ranking", seed=5, features=3)
    unseen = unseen.set_column(
        unseen.column_names.index("few"), "few", [np.arange(500).astype(str)]
    )
    check_exports(model, table, tmp_path)
    check_exports(model, unseen, tmp_path)


@pytest.mark.parametrize("case", PREDICTION_CASES)
def test_contributions_and_importances_match_xgboost(tmp_path, case):
    model, table = train_case_model(case)
    table = table[:300]
    booster, data = check_exports(model, table, tmp_path)
    sources = [name.split(":")[0] for name in booster.feature_names]
    source_matrix = np.equal.outer([*sources, "bias"], [*model.features, "bias"])
    expected = booster.predict(data, pred_contribs=True) @ source_matrix
    np.testing.assert_allclose(model.predict(table, "contributions"), expected, atol=1e-5)
    for importance_type in (
        IMPORTANCE_TYPES if sources == model.features else ("total_gain", "weight")
    ):
        scores = booster.get_score(importance_type=importance_type)
        scores = [scores.get(name, 0) for name in booster.feature_names] @ source_matrix[:-1, :-1]
        np.testing.assert_allclose(
            list(model.importances(importance_type).values()), scores, rtol=1e-4
        )


def test_float32_columns_need_no_encoding(tmp_path):
    model, table = train_case_model("narrow")
    with warnings.catch_warnings(action="error"):
        booster = export_booster(model, tmp_path)
    frame = table.drop_columns("label").to_pandas()
    for data in (to_feature_matrix(table), frame):
        np.testing.assert_array_equal(booster.inplace_predict(data), model.predict(table))
    np.testing.assert_array_equal(
        np.column_stack(model.encode(table).columns), to_feature_matrix(table)
    )
    with pytest.warns(UserWarning, match="XGBoost rounds 'f0'"):
        train_case_model("double")[0].export(tmp_path / "double.json")


@pytest.mark.parametrize(
    "values",
    [
        1 + np.arange(6) * 1e-12,
        [-np.inf, -1e300, -1e-300, 1e-300, 1e300, np.inf],
        np.array([-np.inf, np.finfo("f4").min, 0, 1, np.finfo("f4").max, np.inf], "f4"),
        2**24 + np.arange(6),
        np.arange(6, dtype=np.uint64) + np.uint64(2**63),
        pa.array(1_700_000_000 + np.arange(6), pa.timestamp("s")),
    ],
)
def test_thresholds_that_float32_cannot_represent(tmp_path, values):
    steps = np.arange(700) % 7
    column = pa.array(values).take(pa.array(steps, mask=steps == 6))
    table = pa.table({"price[é]<": column, "label": steps * 1.5})
    model = tb.train(table, "label", objective="reg:squarederror", **FAST_PARAMS)
    assert len(set(model.predict(table))) == 7
    with pytest.warns(UserWarning, match=r"needs model.encode\(data\) for 'price\[é\]<'"):
        booster, _ = check_exports(model, table, tmp_path)
    assert booster.feature_names == ["price_é__:encoded"]


def test_split_of_present_from_missing_values(tmp_path):
    x = np.float32([1, np.nan, np.finfo("f4").max] * 50)
    table = pa.table({"x": x, "label": np.isnan(x) * 2.5})
    model = tb.train(table[:2], "label", objective="reg:squarederror", **FAST_PARAMS)
    booster, _ = check_exports(model, table, tmp_path)
    assert "is present" in model.dump()
    np.testing.assert_array_equal(booster.inplace_predict(x[:, None]), model.predict(table))


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression"])
def test_offset_is_rejected_or_passed_as_base_margin(tmp_path, task):
    table = make_full_table(2000, task, features=3).select(["f0", "f1", "shift", "label"])
    objectives = {"binary": "binary:logistic", "multiclass": "multi:softprob"}
    objective = objectives.get(task, "reg:squarederror")
    check_exports(tb.train(table, "label", objective=objective, n_estimators=0), table, tmp_path)
    model = tb.train(
        table, "label", objective=objective, offset="shift", base_score=0.3, **FAST_PARAMS
    )
    with pytest.raises(tb.TallyboostError, match="offset column 'shift'"):
        model.export(tmp_path / "refused.json")
    assert not (tmp_path / "refused.json").exists()
    expected = model.predict(table)
    margins = np.broadcast_to(table["shift"].to_numpy(), expected.T.shape).T.copy()
    data = xgboost.DMatrix(model.encode(table), base_margin=margins)
    actual = export_booster(model, tmp_path, without_offset=True).predict(data)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_continued_model_with_two_encodings_of_a_column(tmp_path):
    first, table = train_case_model("sets")
    later = make_full_table(1500, "multiclass", seed=3, features=3).select(table.column_names)
    check_exports(tb.train(later, "label", init_model=first, **FAST_PARAMS), table, tmp_path)


def train_regressor(values, labels):
    table = pa.table({"x": values, "label": labels})
    return tb.train(table, "label", objective="reg:squarederror", **FAST_PARAMS), table


def test_base_score_is_a_scalar(tmp_path):
    values = np.linspace(-1, 1, 200, dtype=np.float32)
    check_exports(*train_regressor(values, values + 250), tmp_path)
    document = json.loads((tmp_path / "xgboost.json").read_text())
    assert float(document["learner"]["learner_model_param"]["base_score"]) == pytest.approx(250)


def test_label_shift_is_exported_if_float32_resolves_the_leaves(tmp_path):
    values = np.linspace(-1, 1, 200)
    model, table = train_regressor(values, values + 600)
    assert model.ensemble.objective.label_shift is not None
    check_exports(model, table, tmp_path)
    with pytest.raises(tb.TallyboostError, match="float32"):
        train_regressor(values, values + 3e8)[0].export(tmp_path / "refused.json")
    assert not (tmp_path / "refused.json").exists()


@pytest.mark.parametrize("pair", [(0.3, 0.1 + 0.2), (-1 - 2e-12, -1 - 1e-12), (0.0, 1e-60)])
def test_one_threshold_between_equal_float32_values_requires_encoding(tmp_path, pair):
    model, table = train_regressor(np.tile(pair, 50), np.tile([0.5, 7.25], 50))
    assert len(set(model.predict(table))) == 2
    booster, _ = check_exports(model, table, tmp_path)
    with pytest.raises(ValueError, match="feature_names mismatch"):
        booster.predict(xgboost.DMatrix(table.select(["x"]).to_pandas()))


def test_decimal_float64_values_need_no_encoding(tmp_path):
    values = (np.arange(1000) % 100 - 50) / 10
    model, table = train_regressor(values, np.sin(values))
    actual = export_booster(model, tmp_path).predict(
        xgboost.DMatrix(table.select(["x"]).to_pandas())
    )
    np.testing.assert_allclose(actual, model.predict(table), atol=1e-6)


@pytest.mark.parametrize("classes", [[3, 5, 9], ["bird", "cat", 'd"ö\\g']])
@pytest.mark.parametrize("file_name", ["xgboost.json", "xgboost.ubj"])
def test_classes_attribute_maps_class_indices_to_labels(tmp_path, classes, file_name):
    table = pa.table({"x": np.float32([0, 1, 2] * 50), "label": classes * 50})
    model = tb.train(table, "label", objective="multi:softprob", **FAST_PARAMS)
    booster = export_booster(model, tmp_path, file_name)
    indices = booster.inplace_predict(np.float32([[0], [1], [2]])).argmax(axis=1)
    assert [json.loads(booster.attr("classes"))[index] for index in indices] == classes


@pytest.mark.parametrize("file_name", ["model", "a.b.json", "M.JSON", "M.UBJ", "m.json.ubj"])
def test_suffix_selects_json_or_ubjson(tmp_path, file_name):
    model, table = train_case_model("narrow")
    booster = export_booster(model, tmp_path, file_name, format="xgboost")
    np.testing.assert_array_equal(
        booster.inplace_predict(to_feature_matrix(table)), model.predict(table)
    )
    expected_prefix = b"{L" if file_name.lower().endswith(".ubj") else b'{"'
    assert (tmp_path / file_name).read_bytes().startswith(expected_prefix)


@pytest.mark.parametrize("suffix", ["onnx", "ONNX", "txt", "pkl", "bin", "model", "json.gz"])
def test_other_suffixes_are_errors(tmp_path, capsys, suffix):
    model, path = train_case_model("narrow")[0], tmp_path / f"exported.{suffix}"
    message = "ONNX export is not supported" if suffix.lower() == "onnx" else "unsupported suffix"
    for export_format in (None, "xgboost"):
        with pytest.raises(tb.TallyboostError, match=message):
            model.export(path, export_format)
    model.save(tmp_path / "saved.json")
    assert main(["export", str(tmp_path / "saved.json"), "--out", str(path)]) == 1
    assert message in capsys.readouterr().err
    assert not path.exists()


@pytest.mark.parametrize("export_format", ["onnx", "ubj", ""])
def test_other_formats_are_errors(tmp_path, export_format):
    with pytest.raises(tb.TallyboostError, match="format must be"):
        train_case_model("narrow")[0].export(tmp_path / "exported.json", export_format)
    assert not list(tmp_path.iterdir())
