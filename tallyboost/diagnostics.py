"""Warns of a finished job whose trees have no split."""

from __future__ import annotations

import warnings

from tallyboost.engine.messages import TrainingRequest
from tallyboost.engine.trees.progress import TreeProgress
from tallyboost.params.definitions import Params
from tallyboost.sketch.binning import BinMapper


def warn_if_constant(request: TrainingRequest, row_count: int) -> None:
    """Warn, with the likeliest cause, if `request` grew only single leaves on `row_count` rows."""
    if not isinstance(progress := request.progress, TreeProgress):
        return
    if progress.trees and all(len(tree.left) == 1 for tree in progress.trees):
        hessian_sum = max(float(tree.cover[0]) for tree in progress.trees)
        bin_mapper = progress.get_setup().binning
        cause = _infer_cause(hessian_sum, request.scaled_params, bin_mapper, row_count)
        warnings.warn(f"No tree has a split, so no feature changes a score: {cause}.", stacklevel=3)


def _infer_cause(hessian_sum: float, params: Params, bin_mapper: BinMapper, row_count: int) -> str:
    if row_count < 2 * (min_samples := params.min_child_samples):
        return f"{row_count} rows cannot fill two leaves of min_child_samples={min_samples}"
    if not hessian_sum:
        return "every hessian is 0, as when no query has two rows with different labels"
    if hessian_sum < 2 * params.min_child_weight:
        return (
            f"the rows' hessians sum to {hessian_sum:.3g}, less than two leaves of "
            f"min_child_weight={params.min_child_weight:.3g}. Decrease it, or add rows"
        )
    if (bin_mapper.bin_counts <= 2).all():
        return "every feature has a single value"
    limits = ["min_child_weight", "min_child_samples", "gamma", "reg_alpha", "monotone_constraints"]
    active = [f"{name}={getattr(params, name)}" for name in limits if getattr(params, name)]
    return f"the label is constant, or no split improves the loss within {', '.join(active)}"
