"""A learner's device arrays are freed when its job ends, without the garbage collector."""

import gc

import pytest
from support import make_table

import tallyboost as tb
from tallyboost.engine.learner import Learner


@pytest.mark.parametrize(
    "params", [{"learner": "trees", "n_estimators": 2}, {"learner": "linear", "epochs": 2}]
)
def test_learner_is_not_in_a_reference_cycle(params):
    table = make_table(600)
    tb.train(table, "label", valid=table, device="cpu", **params)  # compiling creates cycles
    gc.collect()
    gc.disable()
    try:
        tb.train(table, "label", valid=table, device="cpu", **params)
        assert not [item for item in gc.get_objects() if issubclass(type(item), Learner)]
    finally:
        gc.enable()
