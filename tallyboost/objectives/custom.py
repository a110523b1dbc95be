"""User-defined objectives and metrics, called with the arrays of one page at a time."""

from __future__ import annotations

import inspect
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from tallyboost.devices import Device
from tallyboost.devices.primitives import Array, Function
from tallyboost.exceptions import TallyboostError
from tallyboost.objectives.base import Objective, Task
from tallyboost.objectives.gradient_kernels import (
    identity_gradient,
    specialize_gradient_kernel,
    write_pointwise_gradients,
)
from tallyboost.objectives.rows import GradientWriter, RowState


@dataclass(frozen=True)
class CustomObjective(Objective):
    """An objective whose gradients are computed by a user-defined `function`."""

    function: Function | None = None  # None in a loaded model

    is_custom = True
    is_capturable = False

    def with_task(self, task: Task, output_count: int = 1) -> Self:
        metric = "mlogloss" if task is Task.MULTICLASS else "rmse"
        return replace(super().with_task(task, output_count), default_metric=metric)

    def with_function(self, function: Function) -> Self:
        """Return a copy with `function(label, margin)`, which returns unweighted derivatives."""
        return replace(self, function=function)

    def bind_gradients(
        self, device: Device, rows: RowState, gradient_scale: float, round_index: Array
    ) -> GradientWriter:
        if (function := self.function) is None:
            raise TallyboostError("To train with a custom objective, pass its function.")
        kernel = specialize_gradient_kernel(
            write_pointwise_gradients, rows.weight, compute_row_gradient=identity_gradient
        )
        queries = rows.queries if _accepts_offsets(function) else None

        def write_gradients(pairs: Array, exponent_histogram: Array) -> None:
            if not len(rows):
                return
            kwargs = {"offsets": queries.offsets.copy()} if queries else {}
            result = function(rows.label.copy(), _to_row_major(rows.margin).copy(), **kwargs)
            derivatives = _validate_derivatives(
                device, function, result, _to_row_major(rows.margin).shape
            )
            for output, (gradient, hessian) in enumerate(zip(*derivatives, strict=True)):
                inputs = gradient, hessian, rows.weight, 0.0, 1.0
                device.run_kernel(
                    kernel, len(rows), *inputs, pairs[output], exponent_histogram[output]
                )

        return write_gradients


CUSTOM_OBJECTIVE = CustomObjective("custom", "rmse")


def compute_custom_metric(
    device: Device, objective: Objective, function: Function, rows: RowState
) -> Array:
    """Return the float32 (rows,) values of `function(label, prediction)` for the page `rows`."""
    prediction = _to_row_major(objective.transform_margins(device, rows.margin.copy()))
    if rows.shift is None:
        result = function(rows.label.copy(), prediction)
    else:
        result = function(rows.label + rows.shift, prediction + rows.shift)
    subject = f"The metric {get_function_name(function)}"
    if np.isscalar(result) or getattr(result, "ndim", None) == 0:
        raise TallyboostError(
            f"{subject} returned a scalar, but must return one value per row. It is called "
            "once per page, and only per-row values can be averaged over the entire dataset."
        )
    return device.xp.ascontiguousarray(
        _validate_array(device, subject, "values", result, (len(rows),))
    )


def get_function_name(function: Function) -> str:
    """Return the name of `function`, which may be a partial or a callable object."""
    wrapped = getattr(function, "func", function)  # a partial has no __name__
    return getattr(function, "__name__", getattr(wrapped, "__name__", type(wrapped).__name__))


def _to_row_major(margin: Array) -> Array:
    return margin[0] if len(margin) == 1 else margin.T


def _accepts_offsets(function: Function) -> bool:
    try:
        return "offsets" in inspect.signature(function).parameters
    except ValueError:  # some compiled functions have no signature
        return False


def _validate_derivatives(
    device: Device, function: Function, result: object, shape: tuple[int, ...]
) -> list[Array]:
    """Return the gradients and hessians in `result`, each as a contiguous (outputs, rows) array."""
    subject = f"The objective {get_function_name(function)}"
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TallyboostError(f"{subject} must return two arrays: (gradient, hessian).")
    gradient = _validate_array(device, subject, "gradients", result[0], shape)
    hessian = _validate_array(device, subject, "hessians", result[1], shape)
    if (min_hessian := float(hessian.min())) < 0:
        raise TallyboostError(
            f"{subject} returned a negative hessian, {min_hessian:g}. "
            "Where the loss is not convex, return a positive approximation."
        )
    return [
        device.xp.ascontiguousarray(array.reshape(shape[0], -1).T) for array in (gradient, hessian)
    ]


def _validate_array(
    device: Device, subject: str, quantity: str, values: object, shape: tuple[int, ...]
) -> Array:
    try:
        with np.errstate(over="ignore"):
            array = device.xp.array(
                values, np.float32
            )  # a copy, since kernels require writable arrays
    except (TypeError, ValueError) as error:
        raise TallyboostError(
            f"{subject} returned {quantity} that are not numbers: {error}"
        ) from error
    if array.shape != shape:
        raise TallyboostError(f"{subject} returned {quantity} of shape {array.shape}, not {shape}.")
    if not device.xp.isfinite(array).all():
        raise TallyboostError(
            f"{subject} returned {quantity} that are NaN, or infinite in float32."
        )
    return array
