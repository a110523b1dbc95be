"""The optimizer state file: a NumPy .npz archive with a JSON header, and no pickle."""

from __future__ import annotations

import io
import json
import os
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tallyboost.exceptions import TallyboostError
from tallyboost.filesystem import open_atomic, to_local_path

OPTIMIZER_FORMAT = "tallyboost.optim"
OPTIMIZER_FORMAT_VERSION = 1
# zipfile raises RuntimeError when corruption looks like encryption or an unknown compression.
CORRUPT_ARCHIVE_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    KeyError,
    RuntimeError,
    TypeError,
    ValueError,
)


@dataclass(frozen=True)
class OptimizerState:
    """The complete state of one optimizer, in host memory."""

    config: dict[str, Any]
    steps: int
    arrays: dict[str, np.ndarray]  # the weights and the accumulators


def write_optimizer_states(path: str | os.PathLike, states: Mapping[str, OptimizerState]) -> None:
    """Atomically write `states`, keyed by parameter name, to the local `path`."""
    path = to_local_path(path, "optimizer's state")
    entries, members = [], dict[str, Any]()
    # Members are named by index, since a parameter's name may be invalid in an archive.
    for index, (name, state) in enumerate(states.items()):
        entries.append(
            {"name": name, "config": state.config, "steps": state.steps, "arrays": [*state.arrays]}
        )
        members |= {f"{index}.{slot}": array for slot, array in state.arrays.items()}
    header = json.dumps(
        {"format": OPTIMIZER_FORMAT, "version": OPTIMIZER_FORMAT_VERSION, "parameters": entries}
    )
    try:
        with open_atomic(path) as file:
            np.savez(file, header=header.encode(), **members)
    except OSError as error:
        raise TallyboostError(f"Cannot write {path}: {error.strerror}.") from error


def read_optimizer_states(path: str | os.PathLike) -> dict[str, OptimizerState]:
    """Read and validate the states in the local `path`, keyed by parameter name."""
    path = to_local_path(path, "optimizer's state")
    try:
        with zipfile.ZipFile(path) as archive:
            header = json.loads(_read_member(archive, "header").item())
            if header["format"] != OPTIMIZER_FORMAT or header["version"] < 1:
                raise ValueError("unknown format")
            if header["version"] > OPTIMIZER_FORMAT_VERSION:
                raise TallyboostError(
                    f"{path} has format version {header['version']}, but this tallyboost reads "
                    f"up to {OPTIMIZER_FORMAT_VERSION}. Upgrade tallyboost."
                )
            return {
                entry["name"]: _read_state(archive, index, entry)
                for index, entry in enumerate(header["parameters"])
            }
    except OSError as error:
        raise TallyboostError(f"Cannot read {path}: {error}.") from error
    except CORRUPT_ARCHIVE_ERRORS as error:
        raise TallyboostError(
            f"{path} is truncated, corrupt or not optimizer state: {error!r}."
        ) from error


def _read_state(archive: zipfile.ZipFile, index: int, entry: dict[str, Any]) -> OptimizerState:
    if type(entry["steps"]) is not int or not 0 <= entry["steps"] < 2**63:
        raise ValueError(f"steps is {entry['steps']!r}")
    arrays = {slot: _read_member(archive, f"{index}.{slot}") for slot in entry["arrays"]}
    if not all(np.isfinite(array).all() for array in arrays.values()):
        raise ValueError("values are not finite")
    return OptimizerState(dict(entry["config"]), entry["steps"], arrays)


def _read_member(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    # Unlike np.load, this checks the member's CRC before it trusts the shape in its header.
    return np.lib.format.read_array(io.BytesIO(archive.read(f"{name}.npy")), allow_pickle=False)
