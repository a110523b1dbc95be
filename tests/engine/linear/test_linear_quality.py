"""Linear models with default parameters, against scikit-learn's solvers at the same penalty."""

import functools

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from linear_support import SPARSE_COLUMNS, make_design_matrices, train_linear
from sklearn import linear_model, metrics, svm
from support import make_table


@functools.cache
def read_splits(directory):
    return tuple(pq.read_table(directory / f"{part}.parquet") for part in ("train", "test"))


@functools.cache
def compute_lbfgs_loss(directory):
    (train, test), solver = (
        read_splits(directory),
        linear_model.LogisticRegression(max_iter=1000, tol=1e-6),
    )
    x, held_out = make_design_matrices(train, test)
    probabilities = solver.fit(x, train["label"].to_numpy()).predict_proba(held_out)
    return metrics.log_loss(test["label"].to_numpy(), probabilities)


def rescale_columns(table):
    """Numeric columns in units from 1e-6 to 1e6, and far from 0."""
    for index, field in enumerate(table.schema):
        if field.name != "label" and pa.types.is_primitive(field.type):
            values = (table[index].to_numpy().astype(float) + 1000) * 10.0 ** (index * 5 % 13 - 6)
            table = table.set_column(index, field.name, [values])
    return table


@pytest.mark.parametrize(
    ("name", "variant"),
    [
        *[(name, "original") for name in ("a9a", "adult", "higgs_sample", "rcv1_sample", "letter")],
        ("covertype_sample", "original"),
        *[(name, "sorted") for name in ("a9a", "adult", "higgs_sample", "rcv1_sample")],
        *[(name, "unscaled") for name in ("adult", "higgs_sample")],
    ],
)
def test_held_out_loss_is_within_one_percent_of_lbfgs(public_data, device_type, name, variant):
    train, test = map(
        rescale_columns if variant == "unscaled" else lambda t: t, read_splits(public_data / name)
    )
    train = train.sort_by("label") if variant == "sorted" else train
    sparse = SPARSE_COLUMNS if "indices" in train.column_names else None
    objective = "multi:softprob" if name == "covertype_sample" else None
    model = train_linear(train, objective=objective, sparse=sparse, device=device_type)
    loss = metrics.log_loss(test["label"].to_numpy(), model.predict(test))
    assert loss <= 1.01 * compute_lbfgs_loss(public_data / name)


def test_breast_cancer_beats_ml_net_with_a_finite_loss(public_data, device_type):
    path = public_data / "breast_cancer" / "all.parquet"
    scores = train_linear(path, device=device_type).evaluate(path, ["auc", "logloss"])
    assert scores["auc"] >= 0.985 and scores["logloss"] < 0.1


def make_standardized_data(rows=4000, features=8, task="binary"):
    table = make_table(rows, features, task)
    return table, make_design_matrices(table, table)[0], table["label"].to_numpy()


def get_standardized_coefficients(model, table):
    return np.array([v * table[name].to_numpy().std() for name, v in model.coefficients.items()])


@pytest.mark.parametrize("combine", ["average", "sound"])
@pytest.mark.parametrize("features", [8, 70])
def test_squared_loss_matches_ridge(device_type, combine, features):
    table, x, y = make_standardized_data(features=features, task="regression")
    model = train_linear(table, l2=500, combine=combine, tolerance=1e-7, device=device_type)
    expected = linear_model.Ridge(alpha=500).fit(x, y).coef_
    np.testing.assert_allclose(get_standardized_coefficients(model, table), expected, atol=1e-3)


@pytest.mark.parametrize(("rows", "features"), [(3000, 8), (20_000, 40)])
@pytest.mark.parametrize(("distribution", "shape"), [("lognormal", (0, 2)), ("standard_t", (1,))])
def test_heavy_tailed_columns_reach_the_exact_solvers_losses(
    device_type, rows, features, distribution, shape
):
    rng = np.random.default_rng(0)
    x = getattr(rng, distribution)(*shape, (2 * rows, features))
    truth = x @ rng.normal(size=features)
    columns = {f"f{index}": column for index, column in enumerate(x.T)}
    scaled = (x - x[:rows].mean(axis=0)) / x[:rows].std(axis=0)

    def predict_margins(y, solver):
        table = pa.table({**columns, "label": y})
        actual = train_linear(table[:rows], device=device_type).predict(table[rows:], "margin")
        solver.fit(scaled[:rows], y[:rows])
        return np.array([actual, scaled[rows:] @ solver.coef_.ravel() + solver.intercept_])

    y = truth + 2.7 * rng.normal(size=2 * rows)
    actual, expected = (predict_margins(y, linear_model.Ridge()) - y[rows:]).std(axis=1)
    assert actual < 1.01 * expected
    y = (truth + 3 * rng.logistic(size=2 * rows) > np.median(truth)).astype(int)
    margins = predict_margins(y, linear_model.LogisticRegression(max_iter=2000, tol=1e-7))
    actual, expected = np.logaddexp(0, margins * (1 - 2 * y[rows:])).mean(axis=1)
    assert actual < 1.01 * expected


def test_l1_matches_lasso_coefficients_and_sparsity(device_type):
    table, x, y = make_standardized_data(features=20, task="regression")
    actual = get_standardized_coefficients(
        train_linear(table, l1=120, l2=0, tolerance=1e-7, device=device_type), table
    )
    expected = linear_model.Lasso(alpha=120 / len(y), tol=1e-9).fit(x, y).coef_
    np.testing.assert_allclose(actual, expected, atol=1e-3)
    assert ((actual == 0) == (expected == 0)).all() and (actual == 0).sum() > 10


def test_l1_on_sparse_rows_reaches_sagas_objective(public_data, device_type):
    train, _ = read_splits(public_data / "rcv1_sample")
    x, y = make_design_matrices(train, train)[0], train["label"].to_numpy()
    solver = linear_model.LogisticRegression(l1_ratio=1, solver="saga", C=2, max_iter=500)
    best = metrics.log_loss(y, solver.fit(x, y).predict_proba(x), normalize=False)
    best += np.abs(solver.coef_).sum() / 2
    model = train_linear(train, sparse=SPARSE_COLUMNS, l1=0.5, l2=0, device=device_type)
    magnitudes = np.abs(list(model.coefficients.values()))
    assert (
        metrics.log_loss(y, model.predict(train), normalize=False) + magnitudes.sum() / 2
        < best * 1.01
    )
    assert (magnitudes == 0).mean() > 0.9


def test_hinge_reaches_a_support_vector_machines_loss(device_type):
    table, x, y = make_standardized_data(2000)
    margins = train_linear(table, objective="binary:hinge", device=device_type).predict(
        table, "margin"
    )
    best = metrics.hinge_loss(y, svm.SVC(kernel="linear").fit(x, y).decision_function(x))
    assert metrics.hinge_loss(y, margins) < 1.01 * best


def test_row_and_class_weights_act_as_scikit_learns(device_type):
    table, x, y = make_standardized_data()
    weights = 50 * np.random.default_rng(0).lognormal(size=len(y))
    params = {"weight": "w", "scale_pos_weight": 3, "l2": 9000, "tolerance": 1e-7}
    model = train_linear(table.append_column("w", [weights]), device=device_type, **params)
    solver = linear_model.LogisticRegression(C=1 / 9000, class_weight={0: 1, 1: 3}, tol=1e-8)
    expected = solver.fit(x, y, weights).decision_function(x)
    np.testing.assert_allclose(model.predict(table, "margin"), expected, atol=0.01)


@pytest.mark.parametrize(
    "optimizer", ["adam", "adagrad", {"name": "sgd", "momentum": 0.5, "nesterov": True}]
)
def test_optimizers_converge_to_the_same_loss(device_type, optimizer):
    table = make_table(4000)
    default, optimized = (
        train_linear(table, valid=table, optimizer=o, device=device_type) for o in (None, optimizer)
    )
    default, optimized = (model.history["valid"]["logloss"] for model in (default, optimized))
    assert optimized[0] != default[0] and optimized[-1] == pytest.approx(default[-1], rel=2e-3)


@pytest.mark.parametrize("combine", ["auto", "average", "sound"])
def test_excessive_learning_rate_never_increases_the_loss(device_type, combine):
    table = make_table(4000, 70, "regression")
    model = train_linear(
        table, valid=table, learning_rate=100, l2=0, combine=combine, device=device_type
    )
    losses = model.history["valid"]["rmse"]
    assert losses[0] <= table["label"].to_numpy().std() + 1e-6 and (np.diff(losses) < 1e-6).all()
    assert losses[-1] < 1.01 * train_linear(table, valid=table, l2=0).history["valid"]["rmse"][-1]
