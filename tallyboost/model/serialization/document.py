"""The model file: versioned JSON without code, host names or times. See docs/model-format.md."""

from __future__ import annotations

import json
import math
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tallyboost.exceptions import TallyboostError
from tallyboost.filesystem import open_atomic, to_local_path
from tallyboost.model.linear import LinearModel
from tallyboost.model.serialization.ensemble import ensemble_from_json, ensemble_to_json
from tallyboost.model.serialization.fields import check_field, parse_finite_array
from tallyboost.model.serialization.linear import linear_from_json, linear_to_json
from tallyboost.model.tree import TreeEnsemble

MODEL_FORMAT, MODEL_FORMAT_VERSION = "tallyboost", 3
MAX_MODEL_BYTES = 1 << 31
PARSE_ERRORS = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)
EvalHistory = dict[str, dict[str, list[float]]]


@dataclass(frozen=True)
class TrainingRecord:
    """The parameters and evaluation history of the training that produced a model."""

    settings: dict[str, Any]
    history: EvalHistory
    best_iteration: int | None
    position_bias: list[float] | None = None
    hessian_scale: float = 1.0  # the factor applied to the penalties that `settings` leaves unset

    @property
    def scores(self) -> dict[str, dict[str, float]]:
        """Each validation metric at the model's last round."""
        end = None if self.best_iteration is None else self.best_iteration + 1
        return {
            name: {metric: values[:end][-1] for metric, values in metrics.items() if values}
            for name, metrics in self.history.items()
        }


def write_model(
    path: str | os.PathLike, fitted: TreeEnsemble | LinearModel, record: TrainingRecord
) -> None:
    """Save `fitted` and `record` to `path`, after checking that `read_model` would accept them."""
    path = to_local_path(path, "model")
    history = _map_history(record.history, lambda v: v if math.isfinite(v) else None)
    document = {
        "format": MODEL_FORMAT,
        "version": MODEL_FORMAT_VERSION,
        "settings": record.settings,
        "history": history,
        "best_iteration": record.best_iteration,
        "position_bias": record.position_bias,
        "hessian_scale": record.hessian_scale,
    }
    try:
        text = encode_json_line(document | model_to_json(fitted))
        _check_size(len(text))
        _parse_document(json.loads(text))
    except PARSE_ERRORS as error:
        raise TallyboostError(f"Cannot save the model to {path}: {error}.") from error
    write_file(path, text, "save the model")


def write_file(path: Path, text: bytes, action: str) -> None:
    """Write `text` to `path` atomically. `action` describes the operation in an error message."""
    try:
        with open_atomic(path) as file:
            file.write(text)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise TallyboostError(f"Cannot {action} to {path}: {cause}.") from error


def read_model(path: str | os.PathLike) -> tuple[TreeEnsemble | LinearModel, TrainingRecord]:
    """Load and validate the model file at `path`."""
    path = to_local_path(path, "model")
    with translate_read_errors(path, "model"), path.open("rb") as file:
        _check_size(os.fstat(file.fileno()).st_size)
        # Reject a data file before reading all of it. The encoding is the one json.loads will use.
        prefix = file.peek(1)
        text = prefix.decode(json.detect_encoding(prefix), "replace")
        check_field(text.lstrip()[:1] in ("{", ""), "format")
        return _parse_document(_decode_json(file.read(), path, MODEL_FORMAT, MODEL_FORMAT_VERSION))


def _check_size(nbytes: int) -> None:
    check_field(
        nbytes <= MAX_MODEL_BYTES, f"size: {nbytes:,} bytes, and the limit is {MAX_MODEL_BYTES:,}"
    )


def _parse_document(document: dict) -> tuple[TreeEnsemble | LinearModel, TrainingRecord]:
    if document["version"] == 1:
        document = _upgrade_version_1(document)
    history = _map_history(document["history"], lambda v: math.nan if v is None else float(v))
    bias, best = document["position_bias"], document["best_iteration"]
    bias = None if bias is None else parse_finite_array(bias, float, "position_bias").tolist()
    check_field(best is None or (type(best) is int and best >= 0), "best_iteration")
    check_field(isinstance(document["settings"], dict), "settings")
    encode_json_line(document["settings"])  # rejects values that could not be saved again
    scale = parse_finite_array([document.get("hessian_scale", 1.0)], float, "hessian_scale").item()
    record = TrainingRecord(document["settings"], history, best, bias, scale)
    return _model_from_json(document), record


def encode_json_line(document: object) -> bytes:
    """Encode `document` as one line of compact JSON. Raises ValueError for NaN or infinity."""
    return json.dumps(document, allow_nan=False, separators=(",", ":")).encode() + b"\n"


def read_document(path: str | os.PathLike, name: str, version: int) -> dict:
    """Read the JSON at `path`, which must have format `name` and a version up to `version`."""
    return _decode_json(Path(path).read_bytes(), path, name, version)


def _decode_json(text: bytes, path: str | os.PathLike, name: str, version: int) -> dict:
    document = json.loads(text)
    check_field(isinstance(document, dict), "format")
    if isinstance(document.get("learner"), dict) and "format" not in document:
        raise ValueError("it is in XGBoost's format, which tallyboost writes but does not read")
    check_field(document.get("format") == name, "format")
    check_field(type(document["version"]) is int and document["version"] > 0, "version")
    if document["version"] > version:
        raise TallyboostError(
            f"{path} has format version {document['version']}, and this release reads up to "
            f"{version}. Upgrade tallyboost."
        )
    return document


@contextmanager
def translate_read_errors(
    path: str | os.PathLike, description: str, remedy: str = ""
) -> Iterator[None]:
    """Convert I/O and parse errors to a TallyboostError with `path`, `description` and `remedy`."""
    try:
        yield
    except OSError as error:
        raise TallyboostError(f"Cannot read the {description} {path}: {error.strerror}.") from error
    except PARSE_ERRORS as error:
        cause = f"missing or unknown {error}" if isinstance(error, KeyError) else error
        message = f"{path} is not a valid tallyboost {description}: {cause}.{remedy}"
        raise TallyboostError(message) from error


def model_to_json(fitted: TreeEnsemble | LinearModel) -> dict[str, Any]:
    """Return the fields of the model file that describe `fitted`."""
    return linear_to_json(fitted) if isinstance(fitted, LinearModel) else ensemble_to_json(fitted)


def compute_fingerprint(fitted: TreeEnsemble | LinearModel) -> int:
    """Return the CRC-32 of `fitted` as JSON. Checkpoints store it, so it must never change."""
    return zlib.crc32(encode_json_line(model_to_json(fitted)))


def _model_from_json(document: dict) -> TreeEnsemble | LinearModel:
    check_field(document["learner"] in ("trees", "linear"), "learner")
    is_linear = document["learner"] == "linear"
    return linear_from_json(document) if is_linear else ensemble_from_json(document)


def _upgrade_version_1(document: dict) -> dict:
    added: dict[str, Any] = {"loss": {}, "tables": [], "position_bias": None}
    return document | added | {"base_margins": [document["base_margin"]]}


def _map_history(history: dict, convert: Callable[[Any], float | None]) -> dict:
    return {
        name: {metric: [convert(value) for value in values] for metric, values in metrics.items()}
        for name, metrics in history.items()
    }
