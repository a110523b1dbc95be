"""A corrupt file is rejected with its name, or loads as a model that supports every operation."""

import functools
import json
import operator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from prediction_support import make_case_table
from support import make_table, serialize_model

import tallyboost as tb
from tallyboost.model.serialization import document as model_format
from tallyboost.model.serialization import ensemble, fields
from tallyboost.model.serialization import tree as tree_format
from tallyboost.model.tree import Tree

pytestmark = pytest.mark.filterwarnings("ignore:The export needs", "ignore:XGBoost rounds")
TABLE = make_case_table("mixed")
INVALID_VALUES = [
    None,
    -1,
    0,
    1,
    2,
    7,
    255,
    2**31,
    -(2**63),
    2**70,
    1e300,
    0.5,
    float("nan"),
    True,
    "",
]
INVALID_VALUES += [
    "x",
    "inf",
    "\ud800",
    "AAAA",
    "few",
    "text",
    "uint64",
    "custom",
    [],
    [0],
    [[1]],
    {},
    ...,
]


@functools.cache
def get_model_bytes():
    options = {"objective": "multi:softprob", "n_estimators": 1, "max_depth": 3, "device": "cpu"}
    model = tb.train(TABLE, "label", valid=TABLE, **options)
    assert (
        any(len(tree.bitsets) for tree in model.ensemble.trees)
        and len(model.ensemble.encodings) == 2
    )
    return serialize_model(model)


def iter_paths(value, path=()):
    """Yield the path of every JSON value in `value`, limited to the first few of each list."""
    keys = list(value) if isinstance(value, dict) else ()
    if isinstance(value, list):
        keys = range(len(value))[: 1 if path == ("trees",) else 3]
    for key in keys:
        yield (*path, key)
        yield from iter_paths(value[key], (*path, key))


def check_file(path, text):
    path.write_bytes(text)
    try:
        model = tb.load(path)
    except tb.TallyboostError as error:
        assert path.name in str(error)
        return False
    model.dump(), model.importances(), model.save(path), model.export(path, without_offset=True)
    try:
        for output in ("value", "leaf", "contributions"):
            assert np.isfinite(model.predict(TABLE[:40], output)).all()
        model.encode(TABLE[:40])
    except tb.TallyboostError as error:
        assert "Column" in str(error)
    return True


@settings(max_examples=1000)
@given(data=st.data())
def test_invalid_or_missing_values(tmp_path, data):
    document = json.loads(get_model_bytes())
    for _ in range(data.draw(st.integers(1, 2))):
        *parents, key = data.draw(st.sampled_from(list(iter_paths(document))))
        parent = functools.reduce(operator.getitem, parents, document)
        parent[key] = data.draw(st.sampled_from(INVALID_VALUES))
        if parent[key] is ...:
            del parent[key]
    check_file(tmp_path / "model.json", json.dumps(document).encode())


def test_modified_bytes_and_truncated_files(tmp_path):
    text, rng, loaded_count = get_model_bytes(), np.random.default_rng(0), 0
    for offset in rng.integers(len(text) - 2, size=200):
        assert not check_file(tmp_path / "model.json", text[:offset])
        byte = bytes([rng.choice(list(b'0123456789-e.,"[]\xff'))])
        loaded_count += check_file(
            tmp_path / "model.json", text[:offset] + byte + text[offset + 1 :]
        )
    assert 0 < loaded_count < 200
    assert not check_file(tmp_path / "model.json", b'{"a":' * 100_000)


@pytest.mark.parametrize(
    ("module", "limit", "value"),
    [
        (model_format, "MAX_MODEL_BYTES", 1000),
        (ensemble, "MAX_FEATURES", 4),
        (fields, "MAX_CLASSES", 3),
        (tree_format, "MAX_TREE_NODES", 3),
        (tree_format, "MAX_TREE_DEPTH", 2),
    ],
)
def test_model_over_a_limit_is_neither_loaded_nor_saved(
    tmp_path, monkeypatch, module, limit, value
):
    (path := tmp_path / "model.json").write_bytes(get_model_bytes())
    model = tb.load(path)
    monkeypatch.setattr(module, limit, value)
    with pytest.raises(tb.TallyboostError, match="the limit"):
        tb.load(path)
    with pytest.raises(tb.TallyboostError, match=r"Cannot save.*the limit"):
        model.save(path)
    assert path.read_bytes() == get_model_bytes()


def test_oversized_file_is_rejected_without_reading(tmp_path):
    with (tmp_path / "model.json").open("wb") as file:
        file.truncate(1 << 40)
    with pytest.raises(tb.TallyboostError, match="the limit is"):
        tb.load(tmp_path / "model.json")


def test_model_with_overflowing_gains_is_saved(tmp_path):
    table = pa.table({"x": np.arange(99.0), "y": np.arange(99) * 1e30})
    model = tb.train(table, "y", n_estimators=2, device="cpu")
    model.save(tmp_path / "model.json")
    np.testing.assert_array_equal(
        tb.load(tmp_path / "model.json").predict(table), model.predict(table)
    )


def test_tree_over_the_shap_depth_predicts_but_has_no_contributions():
    x = np.arange(301)
    model = tb.train(pa.table({"x": x, "y": x * 0.5}), "y", n_estimators=0, base_score=0)
    nodes, zeros = np.arange(601), np.zeros(601, np.float32)
    left = (nodes + 1) * (nodes % 2 == 0) * (nodes < 600)
    chain = Tree(left, 0 * nodes, nodes // 2 + 1, nodes < 0, np.float32(nodes // 2), zeros, zeros)
    deep = tb.Model(replace(model.ensemble, trees=[chain]), model._record, {})
    np.testing.assert_array_equal(deep.predict(x[:, None]), x)
    with pytest.raises(tb.TallyboostError, match="depth 256 or less, not 300"):
        deep.predict(x[:, None], "contributions")


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda document: document["loss"].update(scale_pos_weight=-1),
        lambda document: document["features"][0].update(name="\ud800"),
    ],
)
def test_linear_file_has_the_same_validation(tmp_path, corrupt):
    document = json.loads(serialize_model(tb.train(make_table(99), "label", learner="linear")))
    corrupt(document)
    assert not check_file(tmp_path / "model.json", json.dumps(document).encode())


def test_overwriting_preserves_permissions_and_symlinks(tmp_path):
    model = tb.train(TABLE, "label", objective="multi:softprob", n_estimators=1, device="cpu")
    (private := tmp_path / "private.json").touch(0o600)
    (link := tmp_path / "latest.json").symlink_to(private)
    model.save(link)
    assert link.is_symlink() and private.stat().st_mode & 0o777 == 0o600
    assert serialize_model(tb.load(private)) == serialize_model(model)
