import json
import multiprocessing
import subprocess
import sys

import numpy as np
import pytest
import reference
from support import make_table, serialize_model, to_feature_matrix, write_parquet_files

import tallyboost as tb

TABLE = make_table(5000, missing=0.2)


@pytest.fixture(scope="module")
def model():
    return tb.train(TABLE, "label", valid=TABLE, n_estimators=4, max_depth=3, device="cpu")


def test_predictions_follow_the_documented_format(device_type):
    table = make_table(300_000, missing=0.2)
    table = table.set_column(1, "f1", [table["f1"].to_numpy().astype(float) / 3])
    model = tb.train(
        table.slice(0, 9000), "label", n_estimators=10, max_depth=7, device=device_type
    )
    columns = {name: table[name].to_numpy() for name in model.features}
    margins = reference.predict_from_json(json.loads(serialize_model(model)), columns)
    np.testing.assert_array_equal(model.predict(table, "margin", device=device_type), margins)
    probabilities = model.predict(table, device=device_type)
    np.testing.assert_allclose(probabilities, 1 / (1 + np.exp(-margins)), rtol=1e-6)
    np.testing.assert_array_equal(model.predict(table, "class", device=device_type), margins > 0)


@pytest.mark.parametrize("classes", [[-1, 1], [1, 2], [False, True], [2**40, 2**40 + 1]])
def test_any_two_integer_labels_are_classes(model, classes):
    relabelled = TABLE.set_column(6, "label", [np.array(classes)[TABLE["label"].to_numpy()]])
    other = tb.train(
        relabelled, "label", objective="binary:logistic", n_estimators=4, max_depth=3, device="cpu"
    )
    assert other.classes == classes
    expected = np.array(classes)[model.predict(TABLE, "class")]
    np.testing.assert_array_equal(other.predict(TABLE, "class"), expected)
    assert other.evaluate(relabelled, device="cpu") == model.evaluate(TABLE, device="cpu")


def test_offset_is_added_in_training_and_prediction(device_type):
    table = make_table(5000, task="regression")
    shift = np.arange(5000) % 8 * 16.0
    shifted = table.set_column(6, "label", [table["label"].to_numpy() + shift])
    shifted = shifted.append_column("shift", [shift])
    model = tb.train(shifted, "label", offset="shift", n_estimators=20, device=device_type)
    unshifted = tb.train(table, "label", n_estimators=20, device=device_type)
    assert np.abs(model.predict(shifted) - shift - unshifted.predict(table)).mean() < 0.02


def test_save_and_load_round_trip(model, tmp_path):
    model.save(tmp_path / "model.json")
    loaded = tb.load(tmp_path / "model.json")
    assert serialize_model(loaded) == serialize_model(model)
    assert (loaded.history, loaded.settings, loaded.report) == (model.history, model.settings, {})
    np.testing.assert_array_equal(loaded.predict(TABLE), model.predict(TABLE))


def test_model_without_trees_predicts_the_mean(device_type):
    probabilities = tb.train(TABLE, "label", n_estimators=0, device=device_type).predict(
        TABLE, device=device_type
    )
    np.testing.assert_allclose(probabilities, TABLE["label"].to_numpy().mean(), rtol=1e-6)


def test_failed_save_preserves_the_existing_file(model, tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    (tmp_path / "model.json").write_text("old")
    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(tb.TallyboostError, match="No space left"):
        model.save(tmp_path / "model.json")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_corrupt_and_newer_files_are_rejected(model, tmp_path):
    text, path = serialize_model(model).decode(), tmp_path / "model.json"
    for corrupted, message in [
        (text[:-50], "not a valid"),
        ('{"learner": {}}', "not a valid"),
        (text.replace('"version":3', '"version":99'), "Upgrade"),
        (text.replace('"left":[1,3', '"left":[1,1'), "bad left"),
        (text.replace('"feature":[0', '"feature":[6'), "bad feature"),
    ]:
        path.write_text(corrupted)
        with pytest.raises(tb.TallyboostError, match=message):
            tb.load(path)


def test_predicting_imports_neither_dask_nor_a_gpu_package(model, tmp_path):
    model.save(tmp_path / "model.json")
    write_parquet_files(TABLE, tmp_path / "data")
    code = (
        "import sys, numpy, tallyboost; model = tallyboost.load('model.json');"
        "model.predict('data'); model.predict(numpy.ones((1, 6)), 'contributions');"
        "print({'dask', 'distributed', 'cupy', 'cudf', 'numba.cuda', 'sklearn'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path).strip() == b"set()"


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_forked_process_can_predict(model):
    table = make_table(100_000)
    expected = model.predict(table)

    def check_predictions():
        np.testing.assert_array_equal(model.predict(table), expected)
        np.testing.assert_array_equal(model.predict(to_feature_matrix(table)), expected)

    child = multiprocessing.get_context("fork").Process(target=check_predictions)
    child.start()
    child.join()
    assert child.exitcode == 0
