"""Parallel SGD steps: every partition runs SGD on a minibatch, and the models are combined."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tallyboost.collective.communicator import Communicator
from tallyboost.devices.primitives import Array, Kernel
from tallyboost.engine.linear import kernels, symsgd
from tallyboost.engine.linear.kernels import MAX_FIXED_POINT, PADDING_COLUMNS
from tallyboost.engine.linear.problem import LinearProblem
from tallyboost.engine.store.page_store import Page
from tallyboost.engine.store.streaming import BufferAccess, PageStreamer, PageView
from tallyboost.predictor.linear import ROW_ARRAY_DTYPES, get_row_arrays

FULL_GRADIENT_HEADROOM = 64.0  # a sum over all rows needs a coarser fixed point than a step's
SPARSE_REDUCE_THRESHOLD = 0.25  # a feature's rows per worker and step, below which zeros are unsent
MAX_LOG_DECAY = 4.0  # bounds the logarithm of the L2 decay of a local model over a minibatch
SGD_ACCESS = BufferAccess(
    (*ROW_ARRAY_DTYPES, "label", "weight", "squared_norm", "slot_rows", "margin")
)


@dataclass(frozen=True)
class StepSizes:
    learning_rate: float  # of local SGD
    newton_step_size: float  # the fraction of the Newton step that rare weights take
    is_sound: bool = False  # whether the SymSGD combiner replaces averaging


class ParallelSgd:
    """Optimizes `problem` over `pages[step]`, the local pages of each step.

    `gradient_scale` is a typical gradient's magnitude. Accumulators may use `workspace_bytes`.
    """

    def __init__(
        self,
        communicator: Communicator,
        streamer: PageStreamer,
        pages: Sequence[Sequence[Page]],
        problem: LinearProblem,
        gradient_scale: float,
        workspace_bytes: int,
    ) -> None:
        self._communicator, self._streamer = communicator, streamer
        self._pages, self._problem, self._unit = pages, problem, 2.0**30 / gradient_scale
        self._device = device = communicator.device
        xp, schedule, size = (
            device.xp,
            problem.schedule,
            problem.output_count * problem.weight_count,
        )
        self._private_count = problem.private_count
        if device.has_atomic_add:  # all warps share one accumulator row
            row_count, self._warp_count = 1, schedule.partition_count
        else:
            row_count = max(min(device.accumulator_count, workspace_bytes // (8 * size)), 1)
            self._warp_count = row_count
        self._accumulator = xp.zeros((row_count, size + PADDING_COLUMNS), np.int64)
        self._totals = xp.empty((problem.output_count, problem.weight_count), np.int64)
        rare_square_sums = problem.square_sums[self._private_count - problem.dense_count - 1 :]
        curvatures = rare_square_sums * problem.loss.max_hessian / schedule.step_count
        self._curvatures = xp.asarray(curvatures, np.float32)
        self._damping = problem.l2 + problem.row_curvature
        min_count = SPARSE_REDUCE_THRESHOLD * schedule.step_count * communicator.world_size
        frequent_count = int(np.count_nonzero(problem.nonzero_counts >= min_count))
        self._allreduce_count = max(problem.dense_count + 1 + frequent_count, self._private_count)
        step_rows = schedule.compute_batch_sizes(device).sum(axis=1)
        self._delta_scales = (schedule.batch_size / np.maximum(step_rows, 1)).tolist()
        self._no_weights, self._no_probes = xp.empty(0, np.float32), xp.empty((0, 0), np.float32)
        self._mean_gradient = self._full_gradient = self._signs = self._no_probes

    def compute_full_gradient(self) -> Array:
        """Return the gradient of the summed loss of all rows, at the margins in the pages."""
        problem, unit = self._problem, self._unit / FULL_GRADIENT_HEADROOM
        kernel = self._specialize_kernel(kernels.accumulate_full_gradient)
        sizes = problem.schedule.batch_size, problem.weight_count
        for view in self._streamer.iter_pages([*itertools.chain(*self._pages)], SGD_ACCESS):
            self._run_on_page(kernel, view, *sizes, unit=unit)
        return self._reduce_totals(problem.weight_count) * (FULL_GRADIENT_HEADROOM / self._unit)

    def set_full_gradient(self, weights: Array, gradient: Array, learning_rate: float) -> None:
        """Reduce the variance of later steps of `learning_rate` by the `gradient` at `weights`."""
        xp, problem, count = self._device.xp, self._problem, self._private_count
        intercept, row_count = problem.dense_count, problem.schedule.row_count
        self._full_gradient = (gradient / problem.schedule.step_count).astype(np.float32)
        private, signs = gradient[:, :count], xp.sign(weights[:, :count])
        self._mean_gradient = xp.zeros((problem.output_count, count + PADDING_COLUMNS), np.float32)
        self._mean_gradient[:, count] = private[:, intercept] / row_count
        if problem.l1:  # a zero weight becomes nonzero only if its gradient exceeds the penalty
            new_signs = -xp.sign(private) * (abs(private) > problem.l1)
            self._signs = xp.where(signs, signs, new_signs).astype(np.float32)
            private = (private + problem.l1 * self._signs) * (self._signs != 0)
        # A feature that a few rows dominate is rarely corrected, so its mean gradient is damped.
        max_gains = learning_rate * problem.loss.max_hessian * problem.max_abs_values**2
        factors = xp.asarray(np.minimum(1 / max_gains, 1))
        numeric = private[:, : len(factors)]
        numeric += (factors - 1) * (numeric + problem.l2 * weights[:, : len(factors)])
        self._mean_gradient[:, :count] = private / row_count
        self._mean_gradient[:, intercept] = 0

    def iter_steps(
        self, weights: Array, epoch: int, step_count: int
    ) -> Iterator[Callable[[StepSizes], None]]:
        """Yield a function that updates `weights` for each of the first `step_count` of `epoch`.

        Each function must be called before the next is requested.
        """
        steps, permutation = self._problem.schedule.get_epoch_order(epoch)
        permutation = self._device.xp.asarray(permutation)
        pages = [page for step in steps[:step_count] for page in self._pages[step]]
        views = self._streamer.iter_pages(pages, SGD_ACCESS)
        for step in steps[:step_count]:
            self._communicator.transport.check_aborted()
            step_views = itertools.islice(views, len(self._pages[step]))
            yield functools.partial(self._run_step, weights, step_views, permutation, epoch, step)
        next(views, None)  # lets the streamer finish

    def _run_step(
        self,
        weights: Array,
        views: Iterator[PageView],
        permutation: Array,
        epoch: int,
        step: int,
        sizes: StepSizes,
    ) -> None:
        device, problem, private_count = self._device, self._problem, self._private_count
        xp, schedule = device.xp, problem.schedule
        rate, l2 = sizes.learning_rate, problem.l2 / schedule.row_count
        rate = min(rate, MAX_LOG_DECAY / (l2 * (schedule.batch_size + 8))) if l2 else rate
        probes, local_models = self._no_probes, list[np.ndarray]()
        if sizes.is_sound:
            host_probes = symsgd.sample_probes(private_count, [schedule.seed, epoch, step])
            probes = xp.asarray(host_probes)
        kernel = self._specialize_kernel(kernels.run_local_sgd, sizes.is_sound)
        scalars = rate, 1 - rate * l2, problem.loss.max_hessian
        inputs = kernels.SgdStep(weights, self._mean_gradient, probes, permutation, *scalars)
        for view in views:
            models = self._run_on_page(
                kernel, view, inputs, unit=self._unit, probe_count=len(probes)
            )
            if sizes.is_sound:
                local_models.extend(device.to_host(models)[:, :, :private_count])
        totals = self._reduce_totals(self._allreduce_count)
        if sizes.is_sound:
            start = device.to_host(weights[:, :private_count])
            all_models = list(itertools.chain(*self._communicator.all_gather(local_models)))
            with np.errstate(all="ignore"):
                delta = symsgd.combine_models(start, host_probes, all_models) * self._unit
                delta = np.nan_to_num(delta).clip(-MAX_FIXED_POINT, MAX_FIXED_POINT)
            totals[:, :private_count] = xp.asarray(delta.astype(np.int64))
        params = kernels.UpdateParams(
            intercept_index=problem.dense_count,
            delta_scale=1.0 if sizes.is_sound else self._delta_scales[step],
            learning_rate=rate / schedule.partition_count,
            newton_step_size=sizes.newton_step_size,
            damping=self._damping,
            unit=self._unit,
            l1=problem.l1 / schedule.step_count,
            l2=problem.l2 / schedule.step_count,
        )
        arguments = totals, self._curvatures, self._full_gradient, self._signs, params, weights
        device.run_kernel(kernels.update_weights, problem.weight_count, *arguments)

    def _specialize_kernel(self, kernel: Kernel, is_sound: bool = False) -> Kernel:
        gradient, is_multiclass = self._problem.loss.gradient, self._problem.is_multiclass
        return kernel.specialize(
            compute_loss_gradient=gradient, IS_MULTICLASS=is_multiclass, IS_SOUND=is_sound
        )

    def _run_on_page(
        self, kernel: Kernel, view: PageView, *args: object, unit: float, probe_count: int = 0
    ) -> Array:
        """Run `kernel(page, *args, workspace)`, and return the workspace's local models."""
        device, problem, arrays = self._device, self._problem, view.arrays
        page = kernels.PageRows._make(
            [
                *get_row_arrays(device, arrays),
                *(arrays["label"], arrays.get("weight", self._no_weights), arrays["squared_norm"]),
                *(
                    arrays["margin"],
                    arrays["slot_rows"],
                    problem.dense_count,
                    1 / problem.mean_weight,
                ),
            ]
        )
        # With probes, every minibatch has a separate model.
        batch_count = len(page.row_indices) // problem.schedule.batch_size
        model_count = batch_count if probe_count else min(batch_count, self._warp_count)
        shape = problem.output_count * (1 + probe_count), self._private_count + PADDING_COLUMNS
        models = device.xp.empty((model_count, *shape), np.float32)
        # A cost of 0 selects one thread, if CPU threads would have to share an accumulator row.
        is_parallel = len(self._accumulator) >= min(device.accumulator_count, model_count)
        cost = problem.schedule.batch_size * shape[0] * shape[1] * is_parallel
        workspace = kernels.Workspace(models, self._accumulator, unit)
        device.run_kernel(kernel, model_count, page, *args, workspace, cost=cost)
        return models

    def _reduce_totals(self, allreduce_count: int) -> Array:
        """Sum all workers' accumulators. After `allreduce_count` columns, zeros are not sent."""
        device, communicator, totals = self._device, self._communicator, self._totals
        xp, chunk_size = device.xp, 1 if device.is_simt else kernels.CPU_REDUCTION_COLUMNS
        arguments = -(-totals.size // chunk_size), self._accumulator, totals.reshape(-1)
        device.run_kernel(kernels.reduce_accumulators, *arguments, cost=chunk_size)
        if communicator.world_size == 1:
            return totals
        head, tail = xp.ascontiguousarray(totals[:, :allreduce_count]), totals[:, allreduce_count:]
        communicator.allreduce(head)
        totals[:, :allreduce_count] = head
        if tail.size:
            nonzero = xp.flatnonzero(tail.any(axis=0)).astype(np.int32)
            message = device.to_host(nonzero), device.to_host(tail[:, nonzero])
            for rank, (columns, sums) in enumerate(communicator.all_gather(message)):
                if rank != communicator.rank:
                    tail[:, xp.asarray(columns)] += xp.asarray(sums)
        return totals
