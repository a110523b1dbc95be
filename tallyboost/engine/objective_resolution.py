"""Resolves a job's objective and classes, for all learners."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from tallyboost.data.categories import Category
from tallyboost.data.labels import MAX_CLASSES, LabelStatistics
from tallyboost.exceptions import TallyboostError
from tallyboost.model.base import FittedModel
from tallyboost.objectives.base import Objective, Task
from tallyboost.objectives.registry import get_objective
from tallyboost.params.definitions import Params

type Classes = tuple[Category, ...]

MAX_AMBIGUOUS_COUNT = 32  # any 3 to this many distinct integers could be classes
MIN_RANGE_FRACTION = 0.9  # more integers could be classes if they fill this fraction of their range
# (negative, positive) labels that need no positive_class, in any letter case.
BOOLEAN_PAIRS = (("0", "1"), ("-1", "1"), ("no", "yes"), ("n", "y"), ("false", "true"), ("f", "t"))
# Beyond this ratio of the largest label to the label range, float32 margins lose small leaf values.
LABEL_SHIFT_RATIO = 2.0**4


def resolve_objective(
    params: Params, labels: LabelStatistics, column: str | None, init_model: FittedModel | None
) -> tuple[Objective, Classes | None]:
    """Return the objective configured with `params`, and its classes if it is a classifier.

    Both are inherited from `init_model` if there is one, and otherwise depend on the training
    `labels` of `column`. For a binary task, the second class is the positive one.
    """
    if init_model:
        return init_model.objective.with_options(params.loss_options), init_model.classes
    name = params.objective or _infer_objective_name(params, labels, column)
    objective = get_objective(name, params.learner)
    task = _infer_custom_task(params, labels) if objective.is_custom else objective.task
    if params.num_class and task is not Task.MULTICLASS:
        raise TallyboostError(
            f"num_class={params.num_class} requires multi:softprob, not {objective.name}."
        )
    if params.positive_class is not None and task is not Task.BINARY:
        raise TallyboostError(
            f"positive_class={params.positive_class!r} has no effect with objective "
            f"{objective.name}. Remove it, or use binary:logistic."
        )
    objective = objective.with_options(params.loss_options)
    if task is Task.MULTICLASS:
        classes = _list_classes(labels, column, params.num_class)
        return objective.with_task(task, len(classes)), classes
    if task is Task.BINARY:
        pair = _get_class_pair(labels, column, objective.name)
        return objective.with_task(task), _order_class_pair(pair, column, params.positive_class)
    shift = _select_label_shift(labels) if objective.is_shift_invariant else None
    return replace(objective, label_shift=shift), None


def find_class_index(classes: Sequence[Category], name: Category) -> int | None:
    """Return the index of `name` in two `classes`, or None. The command line passes it as text."""
    normalizers: tuple[Callable[[Category], object], ...] = str, _parse_boolean
    for normalize in normalizers:
        keys, key = list(map(normalize, classes)), normalize(name)
        if key is not None and keys.count(key) == 1:
            return keys.index(key)
    return None


def _infer_objective_name(params: Params, labels: LabelStatistics, column: str | None) -> str:
    """Raises if `labels` could be either classes or quantities."""
    classes = _get_observed_classes(labels)
    if params.group:
        return "rank:ndcg"
    if params.num_class:
        return "multi:softprob"
    if params.positive_class is not None or classes in ((0, 1), (-1, 1)):
        return "binary:logistic"
    classifier = "binary:logistic" if len(classes) == 2 else "multi:softprob"
    if labels.text_source:
        if len(classes) > 2 and _are_fractional_numbers(classes):
            raise TallyboostError(
                f"The label {column!r} contains numbers as text, such as {classes[0]!r}. Cast it "
                "to float64, or pass objective='multi:softprob' if they are class names."
            )
        return classifier
    if len(classes) < 2:
        return "reg:squarederror"
    low, high = int(classes[0]), int(classes[-1])
    fills_range = low in (0, 1) and len(classes) >= MIN_RANGE_FRACTION * (high - low + 1)
    if len(classes) <= MAX_AMBIGUOUS_COUNT or fills_range:
        raise TallyboostError(
            f"The label {column!r} has {len(classes)} distinct integers, from {low} to {high}, "
            f"which could be classes or quantities. Pass objective={classifier!r} for classes, "
            "or objective='reg:squarederror' for quantities such as counts or ratings."
        )
    return "reg:squarederror"


def _infer_custom_task(params: Params, labels: LabelStatistics) -> Task:
    """A custom objective receives numeric labels unchanged, unless `num_class` is set."""
    if not (params.num_class or labels.text_source):
        return Task.REGRESSION
    is_binary = not params.num_class and len(_get_observed_classes(labels)) == 2
    return Task.BINARY if is_binary else Task.MULTICLASS


def _get_observed_classes(labels: LabelStatistics) -> Classes:
    return tuple(sorted(labels.class_counts or ()))


def _are_fractional_numbers(texts: Classes) -> bool:
    with suppress(ValueError):
        return any([float(text) % 1 > 0 for text in texts])
    return False


def _parse_boolean(name: Category) -> bool | None:
    return {"0": False, "false": False, "1": True, "true": True}.get(str(name).lower())


def _get_class_pair(labels: LabelStatistics, column: str | None, objective_name: str) -> Classes:
    observed = _get_observed_classes(labels)
    if len(observed) > 2 or (labels.text_source and len(observed) != 2):
        raise TallyboostError(
            f"{objective_name} requires two classes, but column {column!r} of "
            f"{labels.text_source or labels.maximum[1]} has {len(observed) or 'more'}. "
            "For more than two, use multi:softprob."
        )
    return observed if len(observed) == 2 else (0, 1)


def _order_class_pair(pair: Classes, column: str | None, positive: Category | None) -> Classes:
    if positive is not None:
        if (index := find_class_index(pair, positive)) is None:
            raise TallyboostError(
                f"positive_class={positive!r} is not a class of the label {column!r}, "
                f"which has {pair[0]!r} and {pair[1]!r}."
            )
        return pair[1 - index], pair[index]
    for ordered in (pair, pair[::-1]):
        if not isinstance(pair[0], str) or tuple(str(c).lower() for c in ordered) in BOOLEAN_PAIRS:
            return ordered
    raise TallyboostError(
        f"The label {column!r} has the classes {pair[0]!r} and {pair[1]!r}. Pass "
        f"positive_class={pair[0]!r} or positive_class={pair[1]!r}: the model predicts the "
        "probability of that class."
    )


def _list_classes(labels: LabelStatistics, column: str | None, num_class: int | None) -> Classes:
    if labels.non_integer:
        value, source = labels.non_integer
        raise TallyboostError(
            f"Classes must be integers or text, but column {column!r} of {source} "
            f"contains {value:g}."
        )
    if not (observed := _get_observed_classes(labels)):
        raise TallyboostError(f"Column {column!r} has over {MAX_CLASSES} classes, the limit.")
    if num_class and set(observed) <= set(range(num_class)):
        return tuple(range(num_class))
    if len(observed) != (num_class or max(len(observed), 2)):
        expected = f"num_class is {num_class}" if num_class else "a classifier needs two or more"
        raise TallyboostError(f"The class count of {column!r} is {len(observed)}, but {expected}.")
    return observed


def _select_label_shift(labels: LabelStatistics) -> float | None:
    low, high = labels.residual_range
    is_narrow = 0 < (high - low) * LABEL_SHIFT_RATIO < max(-labels.minimum[0], labels.maximum[0])
    is_binary = labels.class_counts is not None and set(labels.class_counts) <= {0, 1}
    return (low + high) / 2 if is_narrow and not is_binary else None
