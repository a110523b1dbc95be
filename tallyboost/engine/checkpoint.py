"""A directory from which a job can be resumed. See docs/model-format.md.

The start file, written atomically, stores everything that precedes the first round. The log gains
a line for each round. Only complete lines count, so a crash can lose a round but not corrupt one.
The learner's `CheckpointCodec` provides its fields of both files, and may add files.
"""

from __future__ import annotations

import fcntl
import json
import os
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from tallyboost.data.schema import FeatureSchema
from tallyboost.engine.messages import RoundResult, TrainingRequest
from tallyboost.engine.objective_resolution import find_class_index
from tallyboost.engine.progress import JsonObject
from tallyboost.exceptions import TallyboostError
from tallyboost.filesystem import open_atomic, to_local_path
from tallyboost.io.schema_inference import check_schema
from tallyboost.io.source import PARTITION_FIELD_METADATA, DataSource
from tallyboost.model.base import FittedModel
from tallyboost.model.serialization.document import (
    compute_fingerprint,
    encode_json_line,
    read_document,
    translate_read_errors,
)
from tallyboost.model.serialization.fields import COLUMN_KEYS, LOSS_KEYS, check_field
from tallyboost.objectives.custom import get_function_name
from tallyboost.params.definitions import Params

CHECKPOINT_FORMAT, CHECKPOINT_VERSION = "tallyboost checkpoint", 2
START_FILE_NAME, ROUND_LOG_FILE_NAME = "start.json", "rounds.log"
# Stored keys of `job`. They read as phrases, but rewording one breaks released checkpoints.
DTYPES_KEY, INIT_MODEL_KEY = "the features' types", "init_model's checksum"
TRAINING_ROWS_KEY, VALID_ROWS_KEY = "rows of the training data", "rows of validation set {!r}"
STOP_MARKER = "stop"  # the log entry after a round at which a callback stopped the job
FSYNC_INTERVAL_SECONDS = 2.0
RESTART_HINT = " To restart, remove the directory or set checkpoint to another."


def has_checkpoint(directory: str) -> bool:
    """Return whether `directory` has a start file."""
    return (to_local_path(directory, "checkpoint") / START_FILE_NAME).exists()


class Checkpoint:
    """Locks `directory`. If it has a start file for `datasets`, restores it into `request`."""

    def __init__(
        self, directory: str, request: TrainingRequest, datasets: Sequence[DataSource]
    ) -> None:
        self._directory = to_local_path(directory, "checkpoint")
        self._request, self._datasets = request, datasets
        self._codec = request.progress.create_codec(self._directory)
        self._digests: list[int] = []
        self.has_setup, self._sync_time = False, time.monotonic()
        with self._translate_write_errors():
            if not has_checkpoint(directory):
                self._codec.check_directory()
            self._directory.mkdir(parents=True, exist_ok=True)
            self._log = (self._directory / ROUND_LOG_FILE_NAME).open("a+b", buffering=0)
        try:
            self._lock_and_restore()
        except BaseException:
            self._log.close()
            raise

    def close(self) -> None:
        """Flush the log to disk, and release the lock."""
        with self._translate_write_errors(), self._log:
            self._sync_log()

    def read_rounds(self) -> Iterator[tuple[RoundResult, bool]]:
        """Yield each saved round, and whether a callback stopped the job there."""
        path = self._directory / ROUND_LOG_FILE_NAME
        with translate_read_errors(path, "checkpoint", RESTART_HINT):
            entries = list(self._read_entries())
            last = next((entry for entry in reversed(entries) if entry != STOP_MARKER), None)
            for entry, next_entry in zip(entries, [*entries[1:], None], strict=False):
                if entry != STOP_MARKER:
                    scores = {
                        name: {metric: float(value) for metric, value in values.items()}
                        for name, values in entry["scores"].items()
                    }
                    update = self._codec.decode_update(entry, entry is last)
                    yield RoundResult(scores, update), next_entry == STOP_MARKER

    def save_or_verify_setup(self, digests: list[int]) -> None:
        """Write the start file with the datasets' `digests`, or compare them with its own."""
        if self.has_setup:
            valid_names = (f"validation set {name!r}" for name in self._request.valid_names)
            names = "the training data", *valid_names
            for name, saved, actual in zip(names, self._digests, digests, strict=True):
                if saved != actual:
                    raise self._create_mismatch_error(f"other values in {name}")
            return
        document = {
            "format": CHECKPOINT_FORMAT,
            "version": CHECKPOINT_VERSION,
            "job": self._describe_job(),
            "hessian_scale": self._request.hessian_scale,
            "digests": digests,
            **self._codec.encode_setup(),
        }
        document["check"] = zlib.crc32(encode_json_line(document))
        with self._translate_write_errors(), open_atomic(self._directory / START_FILE_NAME) as file:
            file.write(encode_json_line(document))
        self.has_setup, self._digests = True, digests

    def append_round(self, result: RoundResult, retained_rounds: set[int]) -> None:
        """Log `result`. The codec may prune round numbers that are not in `retained_rounds`."""
        scores = {n: {m: repr(float(v)) for m, v in s.items()} for n, s in result.scores.items()}
        with self._translate_write_errors():
            self._append_entry(self._codec.encode_round(result.update, scores))
            self._codec.prune_rounds(retained_rounds, self._sync_log)

    def append_stop_marker(self) -> None:
        """Log that a callback stopped the job at the last round."""
        with self._translate_write_errors():
            self._append_entry(STOP_MARKER)

    def _lock_and_restore(self) -> None:
        try:
            fcntl.flock(self._log, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise TallyboostError(f"Another job is using checkpoint {self._directory}.") from None
        path, request = self._directory / START_FILE_NAME, self._request
        if not path.exists() and not self._log.tell():
            return
        with translate_read_errors(path, "checkpoint", RESTART_HINT):
            document = read_document(path, CHECKPOINT_FORMAT, CHECKPOINT_VERSION)
            check_field(document.pop("check") == zlib.crc32(encode_json_line(document)), "checksum")
            job = document["job"]
            self._check_value("learner", job["learner"], request.params.learner)
            self._codec.restore_setup(document)
            model = request.progress.get_initial_model()
            if document["version"] == 1:
                _adopt_version_1_defaults(request, job, model.schema, self._datasets)
            request.hessian_scale = float(document.get("hessian_scale", 1.0))
            self._check_job(job, model)
            self.has_setup, self._digests = True, document["digests"]

    def _check_job(self, saved_job: JsonObject, model: FittedModel) -> None:
        job, positive = self._describe_job(), self._request.params.positive_class
        if saved_job["objective"] is None and job["objective"] == model.objective.name:
            job["objective"] = None  # the call now specifies the objective that was inferred
        for name, saved in saved_job.items():
            self._check_value(name, saved, job.get(name))
        if positive is not None and find_class_index(model.classes or (), positive) != 1:
            difference = f"classes = {model.classes!r}, not positive_class = {positive!r}"
            raise self._create_mismatch_error(difference)

    def _check_value(self, name: str, saved: object, actual: object) -> None:
        if saved != actual:
            raise self._create_mismatch_error(f"{name} = {saved!r}, not {actual!r}")

    def _describe_job(self) -> JsonObject:
        """Everything that determines the model, except the data's values and the round count."""
        request, init_model = self._request, self._request.progress.init_model
        params, schema = request.scaled_params, request.schema
        row_keys = TRAINING_ROWS_KEY, *map(VALID_ROWS_KEY.format, request.valid_names)
        job = {
            "learner": params.learner,
            "sparse": schema.sparse_columns,
            **{key: getattr(schema.roles, key) for key in COLUMN_KEYS},
            "features": schema.features,
            DTYPES_KEY: schema.dtypes,
            "categorical": schema.categorical_features,
            "valid": request.valid_names,
            INIT_MODEL_KEY: init_model and compute_fingerprint(init_model),
            "objective": _get_name(params.objective),
            "num_class": params.num_class,
            "eval_metric": list(map(_get_name, params.eval_metric)),
            **{key: getattr(params, key) for key in LOSS_KEYS},
            "voting": None,
            **params.to_saved_dict(),
            **{key: data.row_count for key, data in zip(row_keys, self._datasets, strict=True)},
        }
        del job[self._codec.round_count_parameter]
        return json.loads(encode_json_line(job))

    def _read_entries(self) -> Iterator[Any]:
        self._log.seek(0)
        complete_lines, _, _ = (text := self._log.readall()).rpartition(b"\n")
        for line in complete_lines.split(b"\n") if complete_lines else ():
            checksum, _, entry = line.partition(b" ")
            check_field(int(checksum, 16) == zlib.crc32(entry + b"\n"), "checksum")
            yield json.loads(entry)
        self._log.truncate(text.rfind(b"\n") + 1)  # drops a line that a crash truncated

    def _append_entry(self, entry: JsonObject | str) -> None:
        line = encode_json_line(entry)
        unwritten = memoryview(b"%08x " % zlib.crc32(line) + line)
        while unwritten:
            unwritten = unwritten[self._log.write(unwritten) :]
        if time.monotonic() - self._sync_time > FSYNC_INTERVAL_SECONDS:
            self._sync_log()

    def _sync_log(self) -> None:
        os.fsync(self._log.fileno())
        self._sync_time = time.monotonic()

    def _create_mismatch_error(self, difference: str) -> TallyboostError:
        return TallyboostError(
            f"The checkpoint {self._directory} was created with {difference}.{RESTART_HINT}"
        )

    @contextmanager
    def _translate_write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise TallyboostError(
                f"Cannot write the checkpoint {self._directory}: {error.strerror}. "
                "Once that is fixed, the same call resumes from the last complete round."
            ) from error


def _adopt_version_1_defaults(
    request: TrainingRequest, job: JsonObject, saved: FeatureSchema, datasets: Sequence[DataSource]
) -> None:
    """Give `request` the defaults of the release that wrote `job`, so that the same call resumes.

    That release inherited few parameters, and inferred some columns and dtypes differently.
    """
    params, current = request.params, request.schema
    defaults = json.loads(encode_json_line({n: getattr(Params, n) for n in params.implied_names}))
    unset = {n: getattr(Params, n) for n, value in defaults.items() if n in job and job[n] == value}
    request.params, request.includes_zero_weight_rows = replace(params, **unset), True
    fields = (field for _, schema in datasets[0].schemas for field in schema)
    partitions = {field.name for field in fields if field.metadata == PARTITION_FIELD_METADATA}
    roles = replace(current.roles, **{name: None for name in unset.keys() & {*COLUMN_KEYS}})
    if (
        {*current.features} ^ {*saved.features} <= partitions
        and saved.categorical_set - saved.text_features - partitions <= current.categorical_set
        and current.categorical_set & {*params.categorical} <= saved.categorical_set
        and (roles, current.sparse_columns) == (saved.roles, saved.sparse_columns)
    ):
        for dataset in datasets:
            check_schema(dataset, saved.scoring_schema)
        request.schema = saved


def _get_name(value: Any) -> str | None:
    return get_function_name(value) if callable(value) else value
