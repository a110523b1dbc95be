"""The subcommands. Each takes the parsed options, and returns its result as a dict and as text."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tallyboost.core import RESOURCE_PARAMS, Model, load
from tallyboost.exceptions import TallyboostError
from tallyboost.filesystem import to_local_path
from tallyboost.io.discovery import list_files
from tallyboost.model.tree import TreeEnsemble
from tallyboost.params.definitions import PARAM_SPECS, Params
from tallyboost.training import train

if TYPE_CHECKING:
    from distributed import Client

RUNTIME_PARAMS = ("device", *RESOURCE_PARAMS)
MAX_LISTED_FEATURES = 30  # in the text output of `inspect`
CommandResult = tuple[dict[str, Any], str]


def run_demo(options: argparse.Namespace) -> CommandResult:
    """Train the demo's ranker. With `options.json`, its progress goes to standard error."""
    from tallyboost.cli import demo  # imports Dask

    with contextlib.redirect_stdout(sys.stderr if options.json else sys.stdout):
        score = demo.run_demo()
    return {"ndcg@10": score}, f"Held-out NDCG@10: {score:.4f}"


def train_model(options: argparse.Namespace) -> CommandResult:
    """Train on `options.data`, and save the model to `options.out`."""
    params: dict[str, Any] = {name: getattr(options, name) for name in PARAM_SPECS}
    params["device"] = _resolve_device(options)
    Params.from_kwargs(params)
    out = to_local_path(options.out, "model")
    _check_output_path(out, [*options.data, *(options.valid or ())], options.storage_options)
    with _open_client(options) as client:
        model = train(
            options.data,
            options.label,
            valid=options.valid,
            init_model=options.init_model,
            client=client,
            storage_options=options.storage_options,
            verbose=not options.quiet,
            **params,
        )
        model.save(out)
    result = {"out": options.out, **_summarize_model(model), "report": model.report}
    return result, f"Saved {model.fitted.summary} to {options.out}."


def write_predictions(options: argparse.Namespace) -> CommandResult:
    """Write the predictions of `options.model` for `options.data` to `options.out`, as Parquet."""
    model, request = load(options.model), {"keep": options.keep, "output": options.output}
    with _open_client(options) as client:
        runtime = _get_runtime_arguments(options)
        model.predict_to_parquet(options.data, options.out, client=client, **request, **runtime)
    return {"out": options.out, **request}, f"Wrote predictions to {options.out}."


def evaluate_model(options: argparse.Namespace) -> CommandResult:
    """Compute `options.metrics` of `options.model` on `options.data`."""
    model = load(options.model)
    with _open_client(options) as client:
        runtime = _get_runtime_arguments(options)
        scores = model.evaluate(options.data, options.metrics, client=client, **runtime)
    return scores, "\n".join(f"{name} {score:.6g}" for name, score in scores.items())


def inspect_model(options: argparse.Namespace) -> CommandResult:
    """Describe the parameters, the features and the first `options.trees` trees of a model."""
    model = load(options.model)
    result, schema = _summarize_model(model), model.fitted.schema
    result["columns"] = {role: name for role, name in asdict(schema.roles).items() if name}
    result["settings"] = model.settings
    lines = [f"{key}: {value}" for key, value in result.items() if value not in (None, {})]
    dtypes = schema.dtype_by_name | dict.fromkeys(schema.categorical_features, "categorical")
    result["features"] = dtypes
    if isinstance(model.fitted, TreeEnsemble):
        key, title = "importances", options.importance
        values = model.importances(options.importance)
    else:
        key, title, values = "coefficients", "coefficient", model.coefficients
    result[key] = values
    top_names = sorted(values, key=lambda name: -np.abs(values[name]).max())[:MAX_LISTED_FEATURES]
    lines.append(f"{len(schema.features)} features; the largest by {title}:")
    for name in top_names:
        cells = " ".join(f"{value:12.6g}" for value in np.ravel(values[name]))
        lines.append(f"{cells}  {name!r} {dtypes.get(name, '')}".rstrip())
    if options.trees:
        result["dump"] = model.dump(options.trees)
        lines.append(result["dump"])
    return result, "\n".join(lines)


def export_model(options: argparse.Namespace) -> CommandResult:
    """Write `options.model` to `options.out` in `options.format`."""
    model = load(options.model)
    out = to_local_path(options.out, "export")
    if os.path.exists(out) and out.samefile(to_local_path(options.model, "model")):
        raise TallyboostError(f"--out {options.out} would overwrite the model.")
    model.export(out, options.format, without_offset=options.without_offset)
    return {"out": options.out, "format": options.format}, f"Exported to {options.out}."


def _summarize_model(model: Model) -> dict[str, Any]:
    return {
        "objective": model.objective,
        "classes": model.classes,
        "trees": len(model.fitted.trees) if isinstance(model.fitted, TreeEnsemble) else None,
        "best_iteration": model.best_iteration,
        "metrics": model._record.scores,
    }


def _get_runtime_arguments(options: argparse.Namespace) -> dict[str, Any]:
    arguments = {name: getattr(options, name) for name in (*RESOURCE_PARAMS, "storage_options")}
    return arguments | {"device": _resolve_device(options)}


def _open_client(options: argparse.Namespace) -> contextlib.AbstractContextManager[Client | None]:
    if options.scheduler:
        from distributed import Client

        try:
            return Client(options.scheduler)
        except (OSError, ValueError, TypeError) as error:
            raise TallyboostError(f"Cannot connect to --scheduler: {error}") from error
    if options.workers or options.gpus:
        from tallyboost.cli.local_cluster import open_local_client  # imports Dask

        return open_local_client(options.workers or 0, options.gpus or 0)
    return contextlib.nullcontext()


def _resolve_device(options: argparse.Namespace) -> str:
    return options.device or ("cuda" if options.gpus else "cpu" if options.workers else "auto")


def _check_output_path(out: Path, sources: list[str], storage_options: dict | None) -> None:
    """Runs before training, so that an invalid `out` neither wastes a job nor overwrites data."""
    is_parent_writable = os.path.isdir(out.parent) and os.access(out.parent, os.W_OK | os.X_OK)
    if os.path.isdir(out) or not is_parent_writable:
        raise TallyboostError(f"Cannot write the model file --out {out}.")
    target = out.resolve()
    for source in sources:
        filesystem, _, paths = list_files(source, storage_options or {})
        directory = os.path.expanduser(source)
        is_inside = os.path.isdir(directory) and target.is_relative_to(Path(directory).resolve())
        is_input = filesystem is None and target in (Path(path).resolve() for path in paths)
        if is_inside or is_input:
            raise TallyboostError(
                f"--out {out} would overwrite an input file, or be read as input."
            )
