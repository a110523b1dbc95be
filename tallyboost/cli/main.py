"""The `tallyboost` command: its options, its output and its exit codes."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import warnings
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tallyboost
from tallyboost.cli import commands
from tallyboost.exceptions import TallyboostError
from tallyboost.model.inspection import IMPORTANCE_TYPES
from tallyboost.model.interop.xgboost import EXPORT_FORMATS
from tallyboost.params.definitions import PARAM_SPECS, Params
from tallyboost.predictor.base import OUTPUT_TYPES

DATA_HELP = "Parquet files, directories, globs or URLs"
EXIT_CODE_HELP = (
    "Exits with 0 on success, 1 for an error in the data, a model, a parameter or the cluster, "
    "2 for options that cannot be parsed, and 130 if interrupted."
)

Command = Callable[[Namespace], commands.CommandResult]


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line `arguments`, by default `sys.argv`, and return the exit code."""
    options = _build_parser().parse_args(arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: _print_error(f"warning: {message}")
            result, text = options.run(options)
        print(json.dumps(_to_json_value(result)) if options.json else text, flush=True)
    except TallyboostError as error:
        _print_error(str(error))
        if options.json:
            print(json.dumps({"error": str(error)}))
        return 1
    except BrokenPipeError:  # as when piped to `head`; the flush at exit would fail again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    return 0


def _print_error(message: str) -> None:
    print("tallyboost:", *message.splitlines(), file=sys.stderr)


def _to_json_value(value: Any) -> Any:
    """Convert the arrays in `value` to lists, and NaN and infinity, which JSON lacks, to None."""
    text = json.dumps(value, default=lambda array: array.tolist())
    return json.loads(text, parse_constant=lambda _: None)


def _build_parser() -> ArgumentParser:
    parser = ArgumentParser("tallyboost", description=tallyboost.__doc__, epilog=EXIT_CODE_HELP)
    parser.add_argument("--version", action="version", version=tallyboost.__version__)
    subparsers = parser.add_subparsers(required=True, metavar="command")

    def add_command(name: str, run: Command, summary: str, example: str) -> ArgumentParser:
        epilog = f"Example: tallyboost {name} {example}"
        command = subparsers.add_parser(name, help=summary, description=summary, epilog=epilog)
        command.set_defaults(run=run)
        command.add_argument("--json", action="store_true", help="print the result as JSON")
        if name not in ("demo", "train"):
            command.add_argument("model", help="a model file saved by train")
        if name in ("train", "predict", "evaluate"):
            command.add_argument("data", nargs="+", help=DATA_HELP)
            _add_cluster_options(command)
        return command

    add_command("demo", commands.run_demo, "train a ranker on synthetic data", "")

    example = "clicks/ --label clicked --valid held-out/ --out model.json"
    train = add_command("train", commands.train_model, "train a model and save it", example)
    train.add_argument("--label", required=True, help="the column to predict")
    train.add_argument("--out", required=True, help="the model file to write")
    train.add_argument("--valid", nargs="+", help="validation data")
    train.add_argument("--init-model", metavar="FILE", help="a model to continue training")
    train.add_argument("--quiet", action="store_true", help="print no progress")
    _add_param_options(train, PARAM_SPECS)

    summary, example = "write predictions as Parquet", "model.json today/ --keep id --out scores/"
    predict = add_command("predict", commands.write_predictions, summary, example)
    predict.add_argument("--out", required=True, help="a new or empty directory")
    predict.add_argument("--keep", nargs="+", default=(), metavar="NAME", help="columns to copy")
    predict.add_argument("--output", choices=OUTPUT_TYPES, default="value", help="prediction type")
    _add_param_options(predict, commands.RUNTIME_PARAMS)

    summary, example = "score a model on labelled data", "model.json test/ --metrics auc logloss"
    evaluate = add_command("evaluate", commands.evaluate_model, summary, example)
    help_text = "Default: the objective's default metric."
    evaluate.add_argument("--metrics", nargs="+", default=(), metavar="NAME", help=help_text)
    _add_param_options(evaluate, commands.RUNTIME_PARAMS)

    summary = "show a model's parameters, features and trees"
    inspect = add_command("inspect", commands.inspect_model, summary, "model.json --trees 1")
    inspect.add_argument(
        "--importance", choices=IMPORTANCE_TYPES, default="total_gain", help="importance type"
    )
    inspect.add_argument("--trees", type=_parse_count, metavar="N", help="print the first N trees")

    summary = "write a model in XGBoost's format"
    export = add_command("export", commands.export_model, summary, "model.json --out xgboost.json")
    export.add_argument("--out", required=True, help="the .json or .ubj file to write")
    export.add_argument(
        "--format", choices=EXPORT_FORMATS, default=EXPORT_FORMATS[0], help="Treelite reads it too"
    )
    help_text = "omit the offset column; pass it to XGBoost as base_margin"
    export.add_argument("--without-offset", action="store_true", help=help_text)
    return parser


def _add_param_options(parser: ArgumentParser, names: Iterable[str]) -> None:
    group = parser.add_argument_group("parameters")
    for name in names:
        spec, default = PARAM_SPECS[name], getattr(Params, name)
        help_text = spec.help + ("" if default in (None, ()) else f" Default: {default}.")
        group.add_argument(
            "--" + name.replace("_", "-"),
            type=spec.parameter_type.parse_text,
            nargs="+" if spec.parameter_type.is_list else None,
            metavar="|".join(spec.choices) or spec.parameter_type.metavar,
            help=help_text.replace("%", "%%"),
        )


def _add_cluster_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("cluster (default: run in this process)")
    exclusive = group.add_mutually_exclusive_group()
    exclusive.add_argument("--scheduler", metavar="ADDRESS", help="use a running Dask cluster")
    exclusive.add_argument("--workers", type=_parse_count, metavar="N", help="start N CPU workers")
    exclusive.add_argument("--gpus", type=_parse_count, metavar="N", help="start N GPU workers")
    help_text = "options for an object store, as in Dask"
    parser.add_argument("--storage-options", type=_parse_json, metavar="JSON", help=help_text)


def _parse_json(text: str) -> dict[str, Any]:
    # The error must not include `text`, which may contain credentials.
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise ArgumentTypeError("must be a JSON object")


def _parse_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"must be a positive integer, not {text!r}")
    return int(text)
