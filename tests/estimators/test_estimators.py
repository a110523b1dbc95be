"""The scikit-learn estimators."""

import inspect
import pickle

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, check_estimator
from support import (
    make_full_table,
    make_table,
    serialize_model,
    to_feature_matrix,
    write_parquet_files,
)

import tallyboost as tb
from tallyboost.params.definitions import PARAM_SPECS

TABLE = make_table(3000, missing=0.1)
X, Y = to_feature_matrix(TABLE), TABLE["label"].to_numpy()
FAST_PARAMS = {"n_estimators": 8, "learning_rate": 0.5, "max_depth": 3, "device": "cpu"}
# scikit-learn's GradientBoostingRegressor and SGDRegressor also fail this check.
EXPECTED_FAILURES = {
    f"check_sample_weight_equivalence_on_{storage}_data": "weights are quantized or applied once"
    for storage in ("dense", "sparse")
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("BoostedClassifier", FAST_PARAMS),
        ("BoostedRegressor", FAST_PARAMS),
        ("BoostedRanker", FAST_PARAMS),
        ("SymSGDClassifier", {"device": "cpu"}),
        ("SymSGDRegressor", {"device": "cpu"}),
    ],
)
def test_scikit_learn_estimator_checks(name, parameters):
    estimator = getattr(tb, name)(**parameters)
    results = check_estimator(estimator, expected_failed_checks=EXPECTED_FAILURES, on_fail=None)
    failed = {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"}
    assert not failed and sum(r["status"] == "passed" for r in results) > 35
    check_dataframe_column_names_consistency(name, estimator)


def test_constructor_takes_the_training_parameters():
    names = set(inspect.signature(tb.BoostedRegressor).parameters)
    assert {"max_depth", "timeout"} < names - {"callbacks", "verbose"} <= set(PARAM_SPECS)
    assert PARAM_SPECS["max_depth"].help in tb.BoostedRegressor.__doc__
    with pytest.raises(TypeError, match="Did you mean 'max_leaves'"):
        tb.BoostedRegressor(num_leaves=3)
    with pytest.raises(tb.TallyboostError, match="max_depth must be"):
        tb.BoostedRegressor(max_depth=99).fit(X, Y)


@pytest.mark.parametrize(
    "convert",
    [lambda t: t.to_pandas(), lambda t: pytest.importorskip("polars").from_arrow(t), lambda t: t],
)
def test_dataframe_fit_matches_train(convert):
    table = make_full_table(3000, "binary").drop_columns(["qid", "slot", "shift"])
    table = table.rename_columns({"label": "y", "weight": "sample_weight"})
    frame, y = convert(table.drop_columns(["y", "sample_weight"])), table["y"].to_numpy()
    fitted = tb.BoostedClassifier(**FAST_PARAMS).fit(frame, y, table["sample_weight"].to_numpy())
    model = tb.train(table, "y", weight="sample_weight", **FAST_PARAMS)
    assert serialize_model(fitted.model_) == serialize_model(model)
    fitted = pickle.loads(pickle.dumps(fitted))
    np.testing.assert_array_equal(fitted.predict_proba(frame)[:, 1], model.predict(table))
    np.testing.assert_array_equal(fitted.predict(frame), model.predict(table, "class"))
    assert fitted.feature_importances_.shape == (10,)
    assert fitted.feature_importances_.sum() == pytest.approx(1)


def test_rows_are_matched_by_position_and_names_may_collide():
    frame = TABLE.to_pandas().rename(columns={"f5": "y"})
    y = frame.pop("label").set_axis(frame.index[::-1])
    fitted = tb.BoostedClassifier(**FAST_PARAMS).fit(frame, y)
    expected = tb.BoostedClassifier(**FAST_PARAMS).fit(X, Y).predict_proba(X)
    np.testing.assert_array_equal(fitted.predict_proba(frame), expected)


def test_early_stopping_and_init_model():
    early_stopped = tb.BoostedRegressor(n_estimators=99, learning_rate=1, early_stopping_rounds=2)
    early_stopped.fit(X[:2000], Y[:2000], np.ones(2000), eval_set=[(X[2000:], Y[2000:])])
    errors = early_stopped.evals_result_["validation_0"]["rmse"]
    assert early_stopped.best_iteration_ == np.argmin(errors) == len(errors) - 3
    continued = tb.BoostedRegressor(**FAST_PARAMS).fit(X, Y, init_model=early_stopped)
    assert continued.apply(X).shape == (3000, early_stopped.best_iteration_ + 9)


@pytest.mark.parametrize("linear", [False, True])
def test_pipeline_in_grid_search(linear):
    classifier = tb.SymSGDClassifier() if linear else tb.BoostedClassifier(**FAST_PARAMS)
    key = f"{type(classifier).__name__.lower()}__learning_rate"
    search = GridSearchCV(make_pipeline(StandardScaler(), classifier), {key: [1e-9, 0.1]}, cv=2)
    search.set_params(scoring="neg_log_loss").fit(X, Y)
    assert search.best_params_ == {key: 0.1} and search.best_score_ > -0.65


def test_linear_coefficients_from_dense_and_sparse_rows():
    x = np.nan_to_num(X) * (X > 0.3)
    coefficients = np.arange(6.0)
    for data in (x, scipy.sparse.csc_matrix(x)):
        fitted = tb.SymSGDRegressor(device="cpu").fit(data, x @ coefficients + 2)
        np.testing.assert_allclose(
            [*fitted.coef_, *fitted.intercept_], [*coefficients, 2], atol=0.05
        )
        np.testing.assert_array_equal(fitted.predict(x), fitted.predict(scipy.sparse.coo_array(x)))


def test_optuna_tunes_and_prunes():
    optuna = pytest.importorskip("optuna")

    def objective(trial):
        def prune_first_trial(round_info):
            if trial.number == 0 and round_info.round == 2:
                raise optuna.TrialPruned

        params = FAST_PARAMS | {"max_depth": trial.suggest_int("max_depth", 1, 4)}
        fitted = tb.BoostedClassifier(**params, callbacks=[prune_first_trial]).fit(
            X[:2000], Y[:2000]
        )
        return fitted.score(X[2000:], Y[2000:])

    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.RandomSampler(0))
    study.optimize(objective, n_trials=3)
    assert [trial.state.name for trial in study.trials] == ["PRUNED", "COMPLETE", "COMPLETE"]
    assert study.best_value > 0.7


def test_ranker_accepts_qid_or_group_column():
    table = make_table(3000, task="ranking")
    x, y, qid = to_feature_matrix(table), table["label"].to_numpy(), table["qid"].to_numpy()
    model = tb.train(table, "label", group="qid", **FAST_PARAMS)
    ranker = tb.BoostedRanker(**FAST_PARAMS).fit(x, y, qid=qid, eval_set=[(x, y)], eval_qid=[qid])
    np.testing.assert_array_equal(ranker.predict(x), model.predict(table))
    assert ranker.score(x, y, qid) == model.evaluate(table, device="cpu")["ndcg@10"]
    negated_loss = ranker.set_params(eval_metric="rmse").score(x, y, qid)
    assert negated_loss == -model.evaluate(table, "rmse", device="cpu")["rmse"]
    ranker.set_params(eval_metric=None)
    frame, column_ranker = (
        table.drop_columns("label").to_pandas(),
        clone(ranker).set_params(group="qid"),
    )
    assert cross_val_score(column_ranker, frame, y, groups=qid, cv=GroupKFold(2)).min() > 0.6
    with pytest.warns(UserWarning, match="one query"):
        clone(ranker).fit(x, y)


@pytest.mark.parametrize("collection", ["array", "frame"])
def test_dask_collections_with_mismatched_partitions(clusters, tmp_path, collection):
    labels = np.array(["low", "middle", "top"])[Y + (X[:, 0] > 1)]
    expected = tb.BoostedClassifier(**FAST_PARAMS).fit(X, labels, Y + 1.0)
    x, y = da.from_array(X, (700, 4)), da.from_array(labels, 1100)
    if collection == "frame":
        frame = dd.read_parquet(
            write_parquet_files(TABLE.set_column(6, "label", [labels]), tmp_path / "d")
        )
        x, y = frame.drop(columns="label"), frame["label"].repartition(npartitions=2)
    with clusters(2).as_current():
        fitted = tb.BoostedClassifier(**FAST_PARAMS).fit(x, y, Y + 1.0, eval_set=[(x, y)])
    assert len(fitted.model_.report["rows_per_worker"]) == 2
    probabilities = fitted.predict_proba(x)
    assert isinstance(probabilities, da.Array)
    np.testing.assert_array_equal(probabilities.compute(), expected.predict_proba(X))
    np.testing.assert_array_equal(fitted.predict(x).compute(), expected.predict(X))
    assert fitted.score(x, y) == expected.score(X, labels)
    binary = tb.BoostedClassifier(**FAST_PARAMS).fit(x, Y)
    assert binary.predict_proba(x).compute().shape == (3000, 2)
    with pytest.raises(ValueError, match="X has 3000 rows, but y has 2999"):
        binary.fit(x, Y[1:])


@pytest.mark.gpu
def test_gpu_inputs():
    cudf = pytest.importorskip("cudf")
    import cupy

    params = FAST_PARAMS | {"device": "cuda"}
    expected = tb.BoostedClassifier(**params).fit(X, Y).predict_proba(X)
    for x in (cupy.asarray(X), cudf.DataFrame.from_arrow(TABLE.drop_columns("label"))):
        actual = tb.BoostedClassifier(**params).fit(x, cupy.asarray(Y)).predict_proba(x)
        np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize("class_indices", [[0, 1, 3], [1, 2, 3], [2, 3], [3]])
def test_continuing_on_a_subset_keeps_all_classes(class_indices):
    class_index = np.digitize(np.nan_to_num(X[:, 0]), [-1, 0, 1])
    y, mask = np.array(["a", "b", "c", "long"])[class_index], np.isin(class_index, class_indices)
    first = tb.BoostedClassifier(**FAST_PARAMS).fit(X, y)
    continued = tb.BoostedClassifier(**FAST_PARAMS).fit(X[mask], y[mask].tolist(), init_model=first)
    assert continued.classes_.tolist() == ["a", "b", "c", "long"]
    np.testing.assert_array_equal(continued.predict(X), continued.model_.predict(X, "class"))
    assert continued.score(X[mask], y[mask]) > 0.99


def test_init_model_supplies_the_objective_and_must_match_the_estimator(tmp_path):
    first = tb.BoostedRegressor(objective="count:poisson", **FAST_PARAMS).fit(X, Y)
    first.model_.save(tmp_path / "first.json")
    continued = tb.BoostedRegressor(**FAST_PARAMS).fit(X, Y, init_model=tmp_path / "first.json")
    assert continued.model_.objective == "count:poisson"
    assert continued.fit(X, Y, init_model=continued).apply(X).shape == (3000, 24)
    for estimator, init_model, message in [
        (tb.BoostedClassifier(), first, "binary: or multi:"),
        (tb.BoostedRegressor(), tb.SymSGDRegressor().fit(X, Y), "learner='linear'"),
        (tb.BoostedRegressor(), tb.BoostedRegressor(), "not fitted"),
        (tb.BoostedRegressor(), 3, "not a int"),
    ]:
        with pytest.raises(ValueError, match=message):
            estimator.fit(X, Y, init_model=init_model)


def test_validation_weights_apply_without_training_weights():
    weights, unweighted = 1 + 99.0 * (X[:, 3] > 1), tb.BoostedRegressor(**FAST_PARAMS).fit(X, Y)
    fitted = clone(unweighted).fit(X, Y, eval_set=[(X, Y)], sample_weight_eval_set=[weights])
    np.testing.assert_allclose(fitted.predict(X), unweighted.predict(X), atol=1e-4)
    expected = np.average((fitted.predict(X) - Y) ** 2, weights=weights) ** 0.5
    assert fitted.evals_result_["validation_0"]["rmse"][-1] == pytest.approx(expected, rel=1e-5)
    with pytest.raises(ValueError, match="sample_weight_eval_set must be a list"):
        fitted.fit(X, Y, eval_set=[(X, Y)], sample_weight_eval_set=weights)


def test_coef_is_undefined_for_list_columns():
    table = pa.table({"pair": pa.FixedSizeListArray.from_arrays(X[:, :2].ravel(), 2)})
    with pytest.raises(AttributeError, match=r"see model_\.coefficients"):
        _ = tb.SymSGDRegressor(epochs=1, device="cpu").fit(table, Y).coef_


@pytest.mark.parametrize("estimator", [tb.BoostedRegressor, tb.SymSGDRegressor])
@pytest.mark.parametrize("names", [[2023, 2024], [0, 1]])
def test_integer_column_names_are_matched_by_name(estimator, names):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 2)), columns=names)
    fitted = estimator().fit(frame, 3 * frame[names[0]])
    np.testing.assert_array_equal(fitted.predict(frame[names[::-1]]), fitted.predict(frame))
    with pytest.raises(ValueError, match=r"had .* in fit"):
        fitted.predict(frame.set_axis([names[1], 2025], axis=1))
