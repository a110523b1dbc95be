"""Models of one feature whose predictions identify the feature's value."""

from decimal import Decimal

import numpy as np
import pyarrow as pa

import tallyboost as tb

LEARNER_PARAMS = {
    "trees": {"n_estimators": 1, "learning_rate": 1, "reg_lambda": 0, "max_depth": 9},
    "linear": {"learner": "linear", "epochs": 3},
}


def make_decimals(values, precision=38, scale=0):
    decimal_type = pa.decimal128 if precision <= 38 else pa.decimal256
    values = [None if value is None else Decimal(str(value)) for value in values]
    return pa.array(values, decimal_type(precision, scale))


def make_dataset(values, repeats=20):
    """Column `x` cycles through `values`, and `y` is the index of the value."""
    indices = np.arange(repeats * len(values)) % len(values)
    return pa.table({"x": pa.array(values).take(indices), "y": indices * 1.0})


def train_model(data, learner="trees", **params):
    params = {"device": "cpu", **LEARNER_PARAMS[learner], **params}
    return tb.train(data, "y", objective="reg:squarederror", **params)


def predict_values(model, values, **options):
    return model.predict(pa.table({"x": values}), **options)


def reload_model(model, directory):
    model.save(directory / "model.json")
    return tb.load(directory / "model.json")
