"""`tallyboost.train`."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple
from typing import TYPE_CHECKING, Any

from tallyboost.console import is_interactive
from tallyboost.continuation import get_learner, inherit_params, inherit_roles, inherit_schema
from tallyboost.core import Model, resolve_init_model
from tallyboost.data.schema import ColumnRoles, FeatureSchema
from tallyboost.diagnostics import warn_if_constant
from tallyboost.engine.checkpoint import Checkpoint, has_checkpoint
from tallyboost.engine.coordinator import Callback, TrainingCoordinator
from tallyboost.engine.job import Job
from tallyboost.engine.launcher import resolve_client, run_job
from tallyboost.engine.learner import Learner, run_learner
from tallyboost.engine.linear.learner import LinearLearner
from tallyboost.engine.messages import TrainingRequest, WorkerReport
from tallyboost.engine.trees.learner import TreeLearner
from tallyboost.exceptions import TallyboostError
from tallyboost.io.schema_inference import check_schema, infer_schema
from tallyboost.io.sharding import count_block_columns
from tallyboost.io.source import DataSource, open_data_source
from tallyboost.monitor.monitor import Monitor
from tallyboost.params.checks import check_param_consistency, check_unused_params
from tallyboost.params.constraints import check_constraints
from tallyboost.params.definitions import Params

if TYPE_CHECKING:
    from distributed import Client

TRAIN_KEYWORDS = ("valid", "init_model", "client", "callbacks", "storage_options", "verbose")
LEARNER_CLASSES: dict[str, type[Learner]] = {"trees": TreeLearner, "linear": LinearLearner}


def train(
    data: Any,
    label: str,
    *,
    valid: Any = None,
    init_model: Model | str | os.PathLike | None = None,
    client: Client | None = None,
    callbacks: Sequence[Callback] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    verbose: bool | None = None,
    **settings: Any,
) -> Model:
    """Train trees, or with `learner="linear"` a linear model, to predict the column `label`.

    `data` and `valid` are Parquet files, directories, globs or URLs, or lists of them; Dask,
    pandas, cuDF or Polars frames; or Arrow tables. `valid` may be a dict of named sets. The job
    runs on `client`, else on the current Dask client, else in this process. Each of `callbacks`
    receives a `Round`, and stops training there by returning True. `init_model` is a model, or its
    file, to add rounds to. `storage_options` are passed to fsspec, and `verbose` controls progress
    output. docs/settings.md lists the `settings`.
    """
    start_time = time.perf_counter()
    init_model = resolve_init_model(init_model)
    if init_model and settings.get("learner") is None:
        settings["learner"] = get_learner(init_model)
    params = Params.from_kwargs(settings, TRAIN_KEYWORDS)
    valid = valid if isinstance(valid, Mapping) else {} if valid is None else {"valid": valid}
    if not isinstance(callbacks, Iterable):
        callbacks = [callbacks] if callbacks else []
    if init_model:
        params = inherit_params(params, init_model, bool(valid))
    _check_arguments(params, label, valid, callbacks := list(callbacks))
    if not init_model:  # whose columns may satisfy a parameter's requirement
        check_param_consistency(params, bool(valid))
    client = resolve_client(client)
    datasets = [open_data_source(item, storage_options, client) for item in (data, *valid.values())]
    for name, dataset in zip(("data", *valid), datasets, strict=True):
        dataset.require_rows(name)
    if init_model:
        params = inherit_roles(params, init_model, datasets[0])
        check_param_consistency(params, bool(valid))
    schema = _resolve_schema(datasets, label, params, init_model)
    if not (params.checkpoint and has_checkpoint(params.checkpoint)):
        check_unused_params(params, schema)
    quiet, verbose = verbose is False, is_interactive() if verbose is None else verbose
    learner_class = LEARNER_CLASSES[params.learner]
    fitted, record = (init_model.fitted, init_model._record) if init_model else (None, None)
    progress = learner_class.progress_class(fitted, record)
    request = TrainingRequest(params, schema, list(valid), progress, params.max_rounds)
    with contextlib.ExitStack() as stack:
        checkpoint = None
        if params.checkpoint:
            checkpoint = Checkpoint(params.checkpoint, request, datasets)
            stack.callback(checkpoint.close)
            params, schema = request.params, request.schema  # which a migration may change
        feature_count = count_block_columns(schema, is_training=True)
        coordinator = TrainingCoordinator(
            request, callbacks, verbose and not is_interactive(), quiet, checkpoint
        )
        monitor = stack.enter_context(Monitor(coordinator, client, verbose))
        recovery_hooks = (lambda: coordinator.completed_round_count), progress.can_reuse_pages
        job = Job(functools.partial(run_learner, learner_class, request), params, *recovery_hooks)
        job, launch_time = monitor.instrument_job(job), time.perf_counter()
        reports, recovery_count = run_job(
            job, datasets, feature_count, client, coordinator.handle_message
        )
    report = _merge_reports(reports, start_time, launch_time) | {"recoveries": recovery_count}
    warn_if_constant(request, datasets[0].row_count)
    return Model(*coordinator.build_result(), report | monitor.build_report())


def _get_roles(label: str, params: Params) -> ColumnRoles:
    columns = params.weight, params.group, params.group_weight, params.offset, params.position
    return ColumnRoles(label, *columns)


def _resolve_schema(
    datasets: list[DataSource], label: str, params: Params, init_model: Model | None
) -> FeatureSchema:
    features = params.features or (init_model.features if init_model else None)
    column_options = params.exclude, params.categorical, params.sparse
    schema = infer_schema(datasets[0], _get_roles(label, params), features, *column_options)
    if init_model:
        schema = inherit_schema(schema, params, init_model, datasets[0])
    for dataset in datasets[1:]:
        check_schema(dataset, schema.scoring_schema)
    check_constraints(params, schema)
    return schema


def _check_arguments(
    params: Params, label: object, valid: Mapping[Any, Any], callbacks: Sequence[object]
) -> None:
    if not isinstance(label, str):
        raise TallyboostError(f"label must be the name of a column, not a {type(label).__name__}.")
    if "" in astuple(_get_roles(label, params)):
        raise TallyboostError("A label, weight, group or offset column cannot have an empty name.")
    if not all(isinstance(name, str) for name in valid):
        raise TallyboostError(f"The keys of valid must be strings, not {list(valid)}.")
    if not all(map(callable, callbacks)):
        raise TallyboostError("callbacks must be functions that take a Round.")


def _merge_reports(
    reports: list[WorkerReport], start_time: float, launch_time: float
) -> dict[str, Any]:
    root, total_seconds = reports[0], time.perf_counter() - start_time
    phases = {name: max(r.phase_seconds[name] for r in reports) for name in root.phase_seconds}
    return {
        "seconds": {"plan": launch_time - start_time, **phases, "total": total_seconds},
        **{name: sum(report.counters[name] for report in reports) for name in root.counters},
        "rows_per_worker": [report.row_count for report in reports],
        "reader": next((report.reader_name for report in reports if report.reader_name), None),
        **root.metadata,
    }
