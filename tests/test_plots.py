"""A model's plots and its summary in a notebook."""

import io
import re
import sys
from pathlib import Path

import matplotlib
import numpy as np
import pyarrow as pa
import pytest
from support import make_table

import tallyboost as tb

matplotlib.use("agg")
HOSTILE_NAME = r"<b>$\nonsense{$"  # neither valid TeX nor safe HTML


@pytest.fixture(scope="module")
def model():
    train, valid = (
        make_table(2000, seed=seed).rename_columns({"f0": HOSTILE_NAME}) for seed in (0, 1)
    )
    options = {"learning_rate": 0.8, "early_stopping_rounds": 3, "max_depth": 4, "device": "cpu"}
    return tb.train(train, "label", valid={f"_{HOSTILE_NAME}": valid}, **options)


def render_axes(ax):
    ax.figure.savefig(io.BytesIO())
    matplotlib.pyplot.close(ax.figure)
    return ax


def get_texts(labels):
    return [label.get_text() for label in labels]


def test_plot_history(model, tmp_path):
    model.save(tmp_path / "model.json")
    ax = render_axes(tb.load(tmp_path / "model.json").plot_history())
    curve, best = ax.lines
    assert list(curve.get_ydata()) == model.history[f"_{HOSTILE_NAME}"]["logloss"]
    assert best.get_xdata()[0] == model.best_iteration + 1
    assert get_texts(ax.get_legend().get_texts())[0] == f"_{HOSTILE_NAME}"


def test_plot_importance(model):
    ax = render_axes(model.plot_importance())
    names, widths = get_texts(ax.get_yticklabels()), [bar.get_width() for bar in ax.patches]
    assert names[-1] == HOSTILE_NAME and set(names[-3:-1]) == {"f1", "f2"}
    assert widths == sorted(widths) and sum(widths) == pytest.approx(100)
    assert len(render_axes(model.plot_importance(2)).patches) == 2


def test_plot_tree_shows_split_conditions():
    x, color = np.arange(6000) % 10, np.array(["red", "$^$", "blue"])[np.arange(6000) % 3]
    table = pa.table({"x": x, "color": color, "y": 2.0 * (x >= 4) + (color == "red")})
    model = tb.train(
        table, "y", objective="reg:squarederror", n_estimators=1, max_depth=2, device="cpu"
    )
    labels = get_texts(render_axes(model.plot_tree()).texts)
    assert "x\n< 4" in labels and sum(label.startswith("color\nin {") for label in labels) == 2
    sets = {label.split("\n")[1] for label in labels if label.startswith("color")}
    assert sets <= {"in {'red'}", "in {'$^$', 'blue'}"}
    assert sum(label[0] in "+-" for label in labels) == 4
    assert get_texts(render_axes(model.plot_tree(max_depth=0)).texts) == ["x\n< 4\n…"]


def test_plot_tree_draws_names_literally(model):
    assert any(
        label.startswith(HOSTILE_NAME) for label in get_texts(render_axes(model.plot_tree()).texts)
    )


def test_html_summary_escapes_names(model):
    html, best = (
        model._repr_html_(),
        model.history[f"_{HOSTILE_NAME}"]["logloss"][model.best_iteration],
    )
    assert "&lt;b&gt;" in html and "<b>" not in html
    assert "binary:logistic" in html and f"{best:.5g}" in html and "2,000 rows" in html


def test_invalid_arguments_raise(model, monkeypatch):
    no_history = tb.train(make_table(99), "label", n_estimators=1, device="cpu")
    for plot, message in [
        (lambda: model.plot_history("auc"), "logloss"),
        (lambda: model.plot_tree(999), "index must be"),
        (lambda: model.plot_importance(0), "top must be"),
        (no_history.plot_history, "Pass valid"),
    ]:
        with pytest.raises(tb.TallyboostError, match=message):
            plot()
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(tb.TallyboostError, match="pip install matplotlib"):
        model.plot_history()


def test_documentation_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[1] / "docs" / "monitoring.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], {})
    matplotlib.pyplot.close("all")
    assert (tmp_path / "tree.png").read_bytes().startswith(b"\x89PNG")
