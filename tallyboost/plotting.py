"""A model's Matplotlib plots, and its HTML summary in a notebook."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tallyboost.exceptions import TallyboostError
from tallyboost.model import inspection
from tallyboost.model.linear import LinearModel
from tallyboost.model.serialization.tree import decode_thresholds, get_encoded_dtypes
from tallyboost.model.tree import Tree, TreeEnsemble
from tallyboost.monitor.formatting import render_template, truncate_name
from tallyboost.validation import Constraint

if TYPE_CHECKING:
    from matplotlib.axes import Axes

NODE_SPACING_INCHES = 2.6, 0.6  # horizontal, vertical
LITERAL_TEXT: dict[str, Any] = {"parse_math": False}  # or text between dollar signs is TeX
SUMMARY_FEATURE_COUNT = 8


class PlottingMixin:
    """`Model`'s plots. Each draws on `ax`, by default on a new figure, and returns the axes."""

    def plot_history(self: Any, metric: str | None = None, ax: Axes | None = None) -> Axes:
        """Plot `metric` by round. The default is the last metric, which early stopping uses."""
        training_scores = self.report.get("training_scores", {})
        metrics = [*training_scores, *(name for scores in self.history.values() for name in scores)]
        if not metrics:
            raise TallyboostError("This model has no history to plot. Pass valid to train.")
        metric = metrics[-1] if metric is None else metric
        Constraint(str, choices=tuple(dict.fromkeys(metrics))).validate("metric", metric)
        ax, lines = _resolve_axes(ax), []
        if points := training_scores.get(metric):
            lines += ax.plot(list(points), list(points.values()), color="grey", label="training")
        for name, scores in self.history.items():
            if values := scores.get(metric):
                lines += ax.plot(range(1, len(values) + 1), values, label=truncate_name(name))
        if self.best_iteration is not None:
            best = self.best_iteration + 1
            lines.append(ax.axvline(best, color="black", ls=":", label=f"best round, {best}"))
        for text in ax.legend(lines, [str(line.get_label()) for line in lines]).get_texts():
            text.update(LITERAL_TEXT)
        ax.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
        ax.set_xlabel("round")
        ax.set_ylabel(truncate_name(metric), **LITERAL_TEXT)
        return ax

    def plot_importance(self: Any, top: int = 20, ax: Axes | None = None) -> Axes:
        """Plot the `top` features by fraction of the total gain, or of a linear model's weights."""
        Constraint(int, minimum=1).validate("top", top)
        features = _list_top_features(self.fitted, top)[::-1]
        ax = _resolve_axes(ax, (6.4, 1.2 + 0.25 * len(features)))
        ax.barh(range(len(features)), [100 * fraction for _, fraction in features])
        labels = [truncate_name(name, 40) for name, _ in features]
        ax.set_yticks(range(len(features)), labels, **LITERAL_TEXT)
        ax.set_xlabel("fraction of total importance (%)")
        return ax

    def plot_tree(self: Any, index: int = 0, max_depth: int = 3, ax: Axes | None = None) -> Axes:
        """Plot the splits of the tree at `index`, down to `max_depth`."""
        trees = self.ensemble.trees
        if not trees:
            raise TallyboostError("This model has no trees.")
        Constraint(int, minimum=-len(trees), maximum=len(trees) - 1).validate("index", index)
        Constraint(int, minimum=0, maximum=8).validate("max_depth", max_depth)
        return _draw_tree(self.ensemble, trees[index], max_depth, ax)

    def _repr_html_(self: Any) -> str:
        scores, top = self._record.scores, _list_top_features(self.fitted, SUMMARY_FEATURE_COUNT)
        return render_template("summary", model=self, scores=scores, top_features=top)


def _draw_tree(ensemble: TreeEnsemble, tree: Tree, max_depth: int, ax: Axes | None) -> Axes:
    """Draw `tree` from left to right, which leaves space for long feature names."""
    positions: dict[int, tuple[int, float]] = {}  # (x, y) by node; x is the depth
    terminal_nodes: list[int] = []  # leaves, and splits at max_depth

    def assign_position(node: int, depth: int) -> float:
        if (left := int(tree.left[node])) and depth < max_depth:
            y = (assign_position(left, depth + 1) + assign_position(left + 1, depth + 1)) / 2
        else:
            y = len(terminal_nodes)
            terminal_nodes.append(node)
        positions[node] = depth, y
        return y

    assign_position(0, 0)
    width, height = 1 + max(x for x, _ in positions.values()), len(terminal_nodes)
    ax = _resolve_axes(ax, (NODE_SPACING_INCHES[0] * width, NODE_SPACING_INCHES[1] * (height + 1)))
    dtypes, names = get_encoded_dtypes(ensemble), inspection.get_encoded_names(ensemble)
    encodings = inspection.get_feature_encodings(ensemble)
    thresholds = decode_thresholds(tree, dtypes)

    def format_split(node: int) -> str:
        """Rows that satisfy the condition go to the left child."""
        index = tree.feature[node]
        text = inspection.format_split_condition(thresholds[node], dtypes[index], encodings[index])
        suffix = "\n…" if node in terminal_nodes else ""
        return f"{truncate_name(names[index], 22)}\n{truncate_name(text, 28)}{suffix}"

    style = {"ha": "center", "va": "center", **LITERAL_TEXT}
    for node, (x, y) in positions.items():
        left = int(tree.left[node])
        label = format_split(node) if left else f"{tree.value[node]:+.4g}"
        box = {"boxstyle": "round", "fc": "#e3ecfa" if left else "#e2f3ea", "ec": "#8a94a3"}
        ax.text(x, y, label, size=9, bbox=box, **style)
        for child, label in () if node in terminal_nodes else ((left, "yes"), (left + 1, "no")):
            label += ", missing" * (bool(tree.missing_left[node]) == (child == left))
            child_y = positions[child][1]
            ax.plot([x, x, x + 1], [y, child_y, child_y], color="#8a94a3", lw=1)
            ax.text(x + 0.5, child_y - 0.15, label, size=8, color="#667080", **style)
    ax.set(xlim=(-0.5, width - 0.5), ylim=(height - 0.4, -0.6))
    ax.set_axis_off()
    return ax


def _list_top_features(model: TreeEnsemble | LinearModel, count: int) -> list[tuple[str, float]]:
    """Return the `count` most important features, with their fractions of the total importance."""
    importances = inspection.compute_model_importances(model)
    total = importances.total()
    return [(name, value / total) for name, value in importances.most_common(count) if value > 0]


def _resolve_axes(ax: Axes | None, figsize: tuple[float, float] | None = None) -> Axes:
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise TallyboostError("Plotting requires Matplotlib: pip install matplotlib") from error
    return pyplot.subplots(layout="constrained", figsize=figsize)[1]
