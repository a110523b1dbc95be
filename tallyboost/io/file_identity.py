"""Detects that a file differs from the one that the client opened when it planned the job.

Hashing entire files would make the client read the dataset. Instead, an object store's version
tag is compared if there is one. Other files have a checksum of the footer and of sampled bytes,
which any host can compare, and a modification time, which is compared only on one host.
"""

from __future__ import annotations

import functools
import os
import socket
import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import IO, NamedTuple

from fsspec import AbstractFileSystem

TAIL_BYTES = 1 << 16  # the checksum covers all of a file up to this size
CHECKSUM_SAMPLE_COUNT, CHECKSUM_SAMPLE_BYTES = 8, 1 << 10
VERSION_TAG_KEYS = ("ETag", "etag", "generation")


class FileStatus(NamedTuple):
    size: int
    modification_time: int | datetime | None = None
    version_tag: str | int | None = None
    inode: tuple[int, int] | None = None  # the device and inode numbers of a local file
    change_time: int | None = None


def get_file_status(path: str, filesystem: AbstractFileSystem | None) -> FileStatus:
    """The status of `path` on `filesystem`, which is None for a local file."""
    if filesystem is None:
        stat = os.stat(path)
        inode = (stat.st_dev, stat.st_ino) if stat.st_ino else None
        return FileStatus(stat.st_size, stat.st_mtime_ns, None, inode, stat.st_ctime_ns)
    info = filesystem.info(path)
    if version_tag := next(filter(None, map(info.get, VERSION_TAG_KEYS)), None):
        return FileStatus(info["size"], version_tag=version_tag)
    with suppress(NotImplementedError):
        return FileStatus(info["size"], filesystem.modified(path))
    return FileStatus(info["size"])


def compute_checksum(file: IO[bytes], size: int) -> int:
    """The CRC-32 of the tail, the footer and evenly spaced samples of `file`, of `size` bytes."""

    def read_range(start: int, length: int) -> bytes:
        file.seek(start)
        return file.read(length)

    tail_start = max(size - TAIL_BYTES, 0)
    tail = read_range(tail_start, size - tail_start)
    checksum = zlib.crc32(tail)
    if tail_start and tail.endswith(b"PAR1"):
        footer_start = max(size - 8 - int.from_bytes(tail[-8:-4], "little"), 0)
        if footer_start < tail_start:
            checksum = zlib.crc32(read_range(footer_start, tail_start - footer_start), checksum)
        for index in range(CHECKSUM_SAMPLE_COUNT):
            offset = footer_start * index // CHECKSUM_SAMPLE_COUNT
            checksum = zlib.crc32(read_range(offset, CHECKSUM_SAMPLE_BYTES), checksum)
    return checksum


@functools.cache
def get_host_id() -> str:
    """Equal in processes that resolve a path to the same file. Host names are not unique."""
    host_id = socket.gethostname()
    with suppress(OSError):
        host_id += Path("/proc/sys/kernel/random/boot_id").read_text()
        host_id += os.readlink("/proc/self/ns/mnt")
    return host_id


@dataclass
class FileIdentity:
    checksum: int | None  # None if the status has a version tag
    last_verified: tuple[str, FileStatus]  # the last host id to verify the file, and its status

    @staticmethod
    def from_file(file: IO[bytes], status: FileStatus) -> FileIdentity:
        """The identity of the open `file`, which had `status` before it was opened."""
        checksum = None if status.version_tag else compute_checksum(file, status.size)
        return FileIdentity(checksum, (get_host_id(), status))

    def verify_status(
        self, status: FileStatus, open_file: Callable[[], AbstractContextManager[IO[bytes]]]
    ) -> bool:
        """Whether the file, which now has `status` and opens with `open_file()`, is unchanged."""
        host_id, expected = self.last_verified
        if status.size != expected.size:
            return False
        if self.checksum is None:
            return status.version_tag == expected.version_tag
        if host_id == get_host_id() and status.modification_time is not None:
            if status == expected:
                return True
            if status.modification_time != expected.modification_time and status.size > TAIL_BYTES:
                return False  # the change may be between the samples
        with open_file() as file:
            if compute_checksum(file, status.size) != self.checksum:
                return False
        self.last_verified = get_host_id(), status  # this host's copy must not change from now on
        return True
