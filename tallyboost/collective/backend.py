"""Selects NCCL or Dask's connections for collectives between GPUs."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from tallyboost.exceptions import TallyboostError


class GpuInfo(NamedTuple):
    """Identifies a worker's GPU."""

    host_id: Hashable  # NCCL's host identity
    gpu_uuid: Hashable
    has_nccl: bool


def should_use_nccl(collective: str, gpus: Sequence[GpuInfo], encrypted: bool) -> bool:
    """Resolve the parameter `collective` ("auto", "nccl" or "dask") for the workers' `gpus`.

    NCCL is unencrypted, so "auto" does not use it between the hosts of an `encrypted` cluster.
    """
    reason = None
    if not all(gpu.has_nccl for gpu in gpus):
        reason = "NCCL is not installed on every worker"
    elif len(set(gpus)) < len(gpus):
        reason = "two workers share a GPU"
    if collective == "nccl" and reason:
        raise TallyboostError(f"collective='nccl' cannot be used: {reason}.")
    if collective != "auto":
        return collective == "nccl"
    return not reason and not (encrypted and len({gpu.host_id for gpu in gpus}) > 1)
