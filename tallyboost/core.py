"""The model that `train` and `load` return."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from tallyboost.data.schema import ColumnRoles
from tallyboost.devices import open_device
from tallyboost.devices.primitives import Array
from tallyboost.engine.inference import PREDICTION_COLUMN, evaluate_shards, write_predictions
from tallyboost.engine.job import Job
from tallyboost.engine.launcher import resolve_client, run_job
from tallyboost.exceptions import TallyboostError, format_suggestion
from tallyboost.io.matrix_input import coerce_to_frame
from tallyboost.io.output import open_output
from tallyboost.io.schema_inference import check_schema, unify_arrow_schemas
from tallyboost.io.sharding import count_block_columns
from tallyboost.io.source import DataSource, open_data_source
from tallyboost.metrics.registry import resolve_metrics
from tallyboost.model import inspection
from tallyboost.model.interop.encoded_inputs import ExportedFeatures
from tallyboost.model.interop.xgboost import export_model
from tallyboost.model.linear import LinearModel
from tallyboost.model.serialization.document import TrainingRecord, read_model, write_model
from tallyboost.model.tree import TreeEnsemble
from tallyboost.params.definitions import Params
from tallyboost.plotting import PlottingMixin
from tallyboost.predictor.base import OUTPUT_TYPES
from tallyboost.predictor.dispatch import PredictionDispatcher, read_blocks
from tallyboost.validation import STRING_LIST, Constraint

if TYPE_CHECKING:
    from distributed import Client

NameOrNames = str | Sequence[str]
RESOURCE_PARAMS = ("gpu_memory", "host_memory", "spill_directory", "n_jobs")
OUTPUT_CONSTRAINT = Constraint(str, choices=OUTPUT_TYPES)


class Model(PlottingMixin):
    """A fitted model. Data may be anything that `train` takes; columns are matched by name.

    `history` holds each validation metric for every round. After early stopping,
    `best_iteration` is the best round's index in it, and the trees end there. `report` describes
    the run; it is not saved, so a loaded model's is empty.
    """

    def __init__(
        self, fitted: TreeEnsemble | LinearModel, record: TrainingRecord, report: dict[str, Any]
    ) -> None:
        self.fitted, self._record, self.report = fitted, record, report
        self.history, self.best_iteration = record.history, record.best_iteration
        self.settings = record.settings
        self.objective = fitted.objective.name
        self.features = list(fitted.schema.features)
        self.position_bias = record.position_bias
        self.classes = fitted.classes and list(fitted.classes)
        self._dispatcher = PredictionDispatcher(fitted)

    def __repr__(self) -> str:
        return f"<Model: {self.objective}, {self.fitted.summary} on {len(self.features)} features>"

    def predict(
        self,
        data: Any,
        output: str = "value",
        *,
        device: str | None = None,
        n_jobs: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> Array:
        """Return `output` ("value", "margin", "class", "leaf" or "contributions") for each row.

        `data` may also be a 2-D array whose columns are `features`, or one row as a dict. A binary
        classifier's value is the probability of `classes[1]`; with more classes, there is a column
        for each. The result is NumPy; CuPy for data on a GPU; or lazy for a Dask collection. It is
        computed on the CPU, unless the data is on a GPU or `device` is "cuda". `n_jobs`
        limits the threads that read and predict; None or -1 means all cores. `storage_options`
        are passed to fsspec.
        """
        self._check_output(output)
        return self._dispatcher.predict(data, output, device, storage_options, n_jobs)

    def predict_to_parquet(
        self,
        data: Any,
        path: str | os.PathLike,
        *,
        keep: NameOrNames = (),
        output: str = "value",
        client: Client | None = None,
        device: str = "auto",
        storage_options: Mapping[str, Any] | None = None,
        **budgets: Any,
    ) -> None:
        """Write `data`'s `keep` columns and a `prediction` column to a new or empty directory.

        The job runs on `client` and `device`, within `budgets` such as `host_memory`. The files
        appear in `path` together, followed by `_SUCCESS`. `output` is as for `predict`.
        """
        self._check_output(output)
        params, client = _build_job_params(budgets, device=device), resolve_client(client)
        kept_columns = tuple(dict.fromkeys(Constraint(STRING_LIST).validate("keep", keep)))
        if PREDICTION_COLUMN in kept_columns:
            raise TallyboostError(f"keep cannot contain {PREDICTION_COLUMN!r}, the output column.")
        dataset = open_data_source(data, storage_options, client)
        dataset.require_rows("data")
        check_schema(dataset, self.fitted.input_schema)
        args = params, self.fitted, output, unify_arrow_schemas(dataset, kept_columns)
        with open_output(os.fspath(path), storage_options) as transaction:
            worker_function = functools.partial(write_predictions, *args, transaction.staging)
            results = self._run_job(Job(worker_function, params), dataset, client)
            staged = sorted(item for paths in results for item in paths.items())
            transaction.commit([staged_path for _, staged_path in staged])

    def evaluate(
        self,
        data: Any,
        metrics: NameOrNames = (),
        *,
        client: Client | None = None,
        device: str = "auto",
        storage_options: Mapping[str, Any] | None = None,
        **budgets: Any,
    ) -> dict[str, float]:
        """Return `metrics` over all of `data`, using training's label, weight and group columns.

        The job runs on `client` and `device`, within `budgets` such as `host_memory`.
        """
        params = _build_job_params(budgets, device=device, eval_metric=metrics)
        fitted, client = self.fitted, resolve_client(client)
        has_groups = bool(fitted.schema.roles.group)
        resolved_metrics = resolve_metrics(params.eval_metric, fitted.objective, has_groups)
        dataset = open_data_source(data, storage_options, client)
        dataset.require_rows("data")
        check_schema(dataset, fitted.schema.scoring_schema)
        job = Job(functools.partial(evaluate_shards, params, fitted, resolved_metrics), params)
        return self._run_job(job, dataset, client)[0]

    def save(self, path: str | os.PathLike) -> None:
        """Write the model to `path` as JSON, atomically."""
        write_model(path, self.fitted, self._record)

    def _run_job(self, job: Job, dataset: DataSource, client: Client | None) -> list[Any]:
        return run_job(job, [dataset], count_block_columns(self.fitted.schema), client)[0]

    def _check_output(self, output: str) -> None:
        if OUTPUT_CONSTRAINT.validate("output", output) in ("leaf", "contributions"):
            _ = self.ensemble
        if output == "class" and not self.classes:
            raise TallyboostError(f"output='class' needs a classifier, not {self.objective}.")

    @property
    def coefficients(self) -> dict[str, Any]:
        """A linear model's weights by name, in the columns' units. Multiclass gives arrays."""
        return self._linear_model.coefficients

    @property
    def intercept(self) -> Any:
        return self._linear_model.intercept

    @property
    def _linear_model(self) -> LinearModel:
        if not isinstance(self.fitted, LinearModel):
            raise TallyboostError("This operation needs a linear model, not learner='trees'.")
        return self.fitted

    @property
    def ensemble(self) -> TreeEnsemble:
        if not isinstance(self.fitted, TreeEnsemble):
            raise TallyboostError("This operation needs a model of trees, not learner='linear'.")
        return self.fitted

    def importances(self, kind: str = "total_gain") -> dict[str, float]:
        """Return each feature's `kind`: "total_gain", "gain", "weight", "total_cover", "cover"."""
        kind = Constraint(str, choices=inspection.IMPORTANCE_TYPES).validate("kind", kind)
        return inspection.compute_importances(self.ensemble, kind)

    def dump(self, trees: int | None = None) -> str:
        """Return all trees, or the first `trees`, as text with a line for each node."""
        tree_count = None if trees is None else Constraint(int, minimum=0).validate("trees", trees)
        return inspection.dump_trees(self.ensemble, tree_count)

    def export(
        self, path: str | os.PathLike, format: str | None = None, *, without_offset: bool = False
    ) -> None:
        """Write the trees for XGBoost and Treelite, in `format` or that of `path`'s suffix."""
        export_model(self.ensemble, path, format, without_offset)

    def encode(self, data: Any, *, storage_options: Mapping[str, Any] | None = None) -> pa.Table:
        """Return `data` as the float32 columns on which the export reproduces this model."""
        features = ExportedFeatures(self.ensemble)
        schema = replace(self.ensemble.schema, roles=ColumnRoles())
        dataset = open_data_source(coerce_to_frame(data, schema), storage_options)
        with open_device("cpu") as device:
            return features.encode_blocks(device, read_blocks(device, schema, dataset))


def load(path: str | os.PathLike) -> Model:
    """Read the model that `Model.save` wrote to `path`."""
    return Model(*read_model(path), {})


def resolve_init_model(init_model: object) -> Model | None:
    """Validate `init_model`, and load it if it is a path."""
    if isinstance(init_model, str | os.PathLike):
        return load(init_model)
    if not isinstance(init_model, Model | None):
        raise TallyboostError(
            f"init_model must be a tallyboost model or its file, not a {type(init_model).__name__}."
        )
    return init_model


def _build_job_params(budgets: dict[str, Any], **other_params: Any) -> Params:
    for name in budgets.keys() - set(RESOURCE_PARAMS):
        suggestion = format_suggestion(name, RESOURCE_PARAMS)
        raise TallyboostError(f"Unknown keyword {name!r}.{suggestion}")
    return Params.from_kwargs(budgets | other_params)
