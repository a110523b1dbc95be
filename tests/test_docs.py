import re
import runpy
import shlex
from pathlib import Path

import pytest

from tallyboost.cli.demo import write_ranking_data
from tallyboost.cli.main import main
from tallyboost.data.labels import MAX_CLASSES
from tallyboost.data.schema import MAX_FEATURES
from tallyboost.engine.trees.memory_plan import MAX_POOL_FRACTION
from tallyboost.model.serialization import document as format
from tallyboost.model.serialization import tree as tree_format
from tallyboost.objectives.options import MAX_RELEVANCE
from tallyboost.objectives.query_groups import MAX_QUERY_ROWS
from tallyboost.params.definitions import PARAM_SPECS, Params
from tallyboost.predictor import shap_paths

ROOT = Path(__file__).parents[1]
DOCS, README = ROOT / "docs", ROOT / "README.md"
PAGES = sorted(DOCS.glob("*.md"))
TESTED_ELSEWHERE = {"linear.md", "optim.md", "monitoring.md"}  # beside the tests of their subjects


def find_examples(page):
    return re.findall(r"```(python|sh)\n(.*?)```", page.read_text(), re.S)


def run_examples(page):
    names = {"__name__": "__main__"}
    for language, code in find_examples(page):
        if language == "python":
            exec(code, names)
        else:
            assert not any(main(shlex.split(line)[1:]) for line in code.splitlines())
    return names


@pytest.mark.parametrize(
    "name",
    [page.name for page in PAGES if find_examples(page) and page.name not in TESTED_ELSEWHERE],
)
def test_the_examples_run(name, tmp_path, monkeypatch):
    if "import lightgbm" in (DOCS / name).read_text():
        pytest.importorskip("lightgbm")
    monkeypatch.chdir(tmp_path)
    run_examples(DOCS / name)


def test_the_readme_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, directory in enumerate(["clicks", "clicks-valid", "today"]):
        write_ranking_data(tmp_path / directory, 1, seed)
    assert run_examples(README)["scores"].shape == (20_000,)
    assert (tmp_path / "ranker.json").exists()


def find_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [README, *PAGES], ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in find_anchors(target)


def test_the_readme_lists_every_page():
    assert not [page.name for page in PAGES if f"(docs/{page.name}) |" not in README.read_text()]


def test_the_settings_page_is_current():
    assert (DOCS / "settings.md").read_text() == runpy.run_path(DOCS / "write_settings.py")[
        "page"
    ]()


def test_the_defaults_beside_other_libraries_are_current():
    section = (DOCS / "coming-from.md").read_text().split("## Names and defaults")[1]
    rows = re.findall(r"^\| `(\w+)` \| [*`]*([\w.]*)[*`]* ?\|(?:.*\|){4}$", section, re.M)
    assert len(rows) > 15
    for name, documented in rows:
        if (default := getattr(Params, name)) is not None:
            assert type(default)(documented) == default


def test_the_limits_are_current():
    limits = {
        "Features, counting each element of a list": f"{MAX_FEATURES:,}",
        "Classes": f"{MAX_CLASSES:,}",
        "Rows in a query": f"{MAX_QUERY_ROWS:,}",
        "A label of `rank:ndcg`": MAX_RELEVANCE,
        "Rounds or epochs": f"{PARAM_SPECS['n_estimators'].maximum:,}",
        "Depth, for SHAP values": shap_paths.MAX_SHAP_DEPTH,
        "Nodes in a tree": f"{tree_format.MAX_TREE_NODES:,}",
        "A model file": f"{format.MAX_MODEL_BYTES >> 30} GiB",
        "Histograms": f"{MAX_POOL_FRACTION:.0%}",
    }
    limits |= {
        f"`{n}`": f"{PARAM_SPECS[n].maximum:,}" for n in ("max_depth", "max_leaves", "max_bin")
    }
    page = (DOCS / "limits.md").read_text()
    for name, maximum in limits.items():
        assert re.search(rf"\| {name} \| {maximum}[,.]? ", page), name
