"""Builds pages, and computes gradients and metrics, for the tests of objectives and metrics."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from tallyboost.devices import open_device
from tallyboost.metrics.evaluator import MetricEvaluator
from tallyboost.metrics.registry import METRICS, resolve_metrics
from tallyboost.objectives import gradient_kernels
from tallyboost.objectives.base import Task
from tallyboost.objectives.options import LossOptions
from tallyboost.objectives.query_groups import SORT_TILE_ROWS, QueryGroups
from tallyboost.objectives.registry import OBJECTIVES, get_objective, list_objectives
from tallyboost.objectives.rows import DatasetTotals, RowState

LARGE_ROW_COUNT = 700_001  # more rows than one pass of a GPU's grid


class SingleWorkerReducer:
    def allreduce(self, array):
        """The sum over one worker is the identity."""


class Pages(list):
    def bind_rows(self, bind):
        tasks = [bind(rows) for rows in self]
        return lambda: [task() for task in tasks]


def run_on_worker_threads(device_type, count, task):
    """Return the results of `task(device, reducer, rank)` on `count` threads."""
    barrier, arrays = threading.Barrier(count, timeout=120), [None] * count

    def run(rank):
        class BarrierReducer:
            def allreduce(self, array):
                arrays[rank] = device.to_host(array).copy()
                barrier.wait()
                array[...] = device.xp.asarray(sum(arrays))
                barrier.wait()

        with open_device(device_type) as device:
            return task(device, BarrierReducer(), rank)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


def make_objective(name, output_count=1, **options):
    objective = get_objective(name).with_options(LossOptions(**options))
    return objective.with_task(Task.MULTICLASS, output_count) if output_count > 1 else objective


def make_rows(device, label, margin, weight=(), sizes=None, query_weights=(), row_hashes=None):
    label, margin, weight, query_weights = (
        device.xp.asarray(np.array(values, np.float32, order="C"))
        for values in (label, np.atleast_2d(margin), weight, query_weights)
    )
    queries = None if sizes is None else QueryGroups(device, np.cumsum([0, *sizes]), query_weights)
    row_hashes = None if row_hashes is None else device.xp.asarray(row_hashes, np.uint32)
    return RowState(label, weight, margin, queries, row_hashes)


def make_ranking_data(seed, sizes, ties, label_count=4):
    random = np.random.default_rng(seed)
    margin = random.standard_normal(sum(sizes)).astype(np.float32)
    label = random.integers(0, label_count, sum(sizes)) * np.repeat(
        random.random(len(sizes)) < 0.9, sizes
    )
    return label, np.round(margin * ties) if ties is not None else margin


def get_query_slices(sizes):
    return [slice(*bounds) for bounds in itertools.pairwise(np.cumsum([0, *sizes]))]


def run_gradient_kernels(device, objective, rows, scale=1.0, round_index=0):
    """Return (rows, 2) or (outputs, rows, 2) pairs, after checking their exponent histograms."""
    pairs = device.xp.full(rows.margin.shape, -1, np.int64)
    histograms = device.xp.zeros((len(pairs), *gradient_kernels.EXPONENT_HISTOGRAM_SHAPE), np.int64)
    device_round = device.xp.zeros(1, np.int64)
    write_gradients = objective.bind_gradients(device, rows, scale, device_round)
    if objective.is_capturable:  # replay a captured graph in a later round, on dirty buffers
        replay = device.create_graph_runner()
        replay("gradients", lambda: write_gradients(pairs, histograms))
        histograms[...], device_round[...] = 0, round_index
        replay("gradients", lambda: write_gradients(pairs, histograms))
    else:
        write_gradients(pairs, histograms)
    actual = device.to_host(pairs).view(np.float32).reshape(*pairs.shape, 2)
    for values, histogram in zip(actual, device.to_host(histograms), strict=True):
        max_exponents = [np.flatnonzero(row).max(initial=0) for row in histogram[:2]]
        assert (
            max_exponents == (np.abs(values).max(axis=0, initial=0).view(np.int32) >> 23).tolist()
        )
    return actual[0] if len(actual) == 1 else actual


def evaluate_metrics(device, objective, pages, *names, reducer=None):
    reducer, pages = reducer or SingleWorkerReducer(), Pages(pages)
    totals = DatasetTotals.from_pages(device, reducer, pages, "rows")
    metrics = resolve_metrics(names, objective, pages[0].queries is not None)
    evaluator = MetricEvaluator(device, reducer, pages, totals, objective, metrics)
    first, second = (evaluator.evaluate_async()() for _ in range(2))
    np.testing.assert_equal(second, first)
    return first


def compute_margins_and_scale(device, objective, pages, base_score=None, has_offset=False):
    """Return the base margins and the gradient scale."""
    reducer, pages = SingleWorkerReducer(), Pages(pages)
    data = device, reducer, pages, DatasetTotals.from_pages(device, reducer, pages, "rows")
    base_margins = objective.compute_base_margins(*data, base_score, has_offset)
    return base_margins, objective.compute_gradient_scale(*data)


def run_objective_kernels(device):
    """Run every variant of every kernel in `tallyboost.objectives`."""
    sizes = [3, SORT_TILE_ROWS["cpu"] + 1]
    indices = np.arange(sum(sizes))
    objectives = [
        make_objective(name, 1 + 2 * OBJECTIVES[name].is_multiclass)
        for name in list_objectives("trees")
    ]
    objectives += [
        *(
            make_objective(o.name, lambdarank_pair_method="mean")
            for o in objectives
            if o.is_ranking
        ),
        make_objective("binary:logistic", scale_pos_weight=2),
        make_objective(lambda label, margin: (margin, label)),
    ]
    unused = {**METRICS}
    for objective in objectives:
        label = 1 + indices % 2 if objective.domain.is_positive else indices % 2
        margin = np.tile(np.sin(indices), (objective.output_count, 1))
        rows = make_rows(device, label, margin, sizes=sizes, row_hashes=indices)
        run_gradient_kernels(
            device, objective, rows, compute_margins_and_scale(device, objective, [rows])[1]
        )
        run_gradient_kernels(device, objective, replace(rows, weight=rows.label + 1))
        compute_margins_and_scale(device, objective, [rows], has_offset=True)
        if objective.name == "rank:pairwise":
            evaluate_metrics(device, objective, [rows], "aucpr")
            QueryGroups(device, np.cumsum([0, *sizes]), rows.weight, rows.label).sort_rows(
                rows.label
            )
        names = [name for name, metric in unused.items() if metric.link in (None, objective.link)]
        if names:
            evaluate_metrics(device, objective, [rows], *names)
            unused = {name: metric for name, metric in unused.items() if name not in names}
        if objective.name in ("binary:logistic", "count:poisson"):
            evaluate_metrics(device, objective, [rows], "rmse", "precision@2")
        objective.transform_margins(device, rows.margin)
    assert not unused
