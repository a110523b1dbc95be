"""Paths and files: fsspec filesystems, credential redaction, local paths and atomic writes."""

from __future__ import annotations

import os
import re
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import fsspec
from fsspec import AbstractFileSystem

from tallyboost.exceptions import TallyboostError

URL_SCHEME_PATTERN = re.compile(r"[A-Za-z][\w+.:-]*://")
# A secret key may contain a slash.
URL_USERINFO_PATTERN = re.compile(r"(?<=://)(?:[^/@\s]*|[^/:@\s]*:(?![0-9]+/)[^@\s]*)@")
URL_QUERY_PATTERN = re.compile(r"(https?://[^?\s]*)\?[^\s'\"]*")  # may contain a signature
PUBLIC_OPTION_PATTERN = re.compile(r"endpoint|region|host|profile|protocol|^fo$")
MIN_SECRET_LENGTH = 4  # redacting shorter strings would corrupt the message


def resolve_filesystem(url: str, storage_options: Mapping | None) -> tuple[AbstractFileSystem, str]:
    """The filesystem of `url` and `storage_options`, with an empty listing cache, and the path."""
    filesystem, path = fsspec.core.url_to_fs(url, **(storage_options or {}))
    userinfo = URL_USERINFO_PATTERN.search(url)
    if (
        userinfo and ":" in userinfo[0] and path.startswith(userinfo[0])
    ):  # it would be sent as a bucket
        raise TallyboostError(f"Pass the credentials for {redact_urls(url)} in storage_options.")
    filesystem.invalidate_cache()
    return filesystem, path


def is_local_filesystem(filesystem: AbstractFileSystem) -> bool:
    """Whether `filesystem` is the operating system's."""
    return "local" in filesystem.protocol


def is_object_store(filesystem: AbstractFileSystem, path: str) -> bool:
    """Whether `path` on `filesystem` starts with a bucket, whose directories are key prefixes."""
    return not (is_local_filesystem(filesystem) or path.startswith("/"))


def redact_urls(text: str) -> str:
    """`text` without the userinfo and query string of any URL."""
    return URL_QUERY_PATTERN.sub(r"\1", URL_USERINFO_PATTERN.sub("", text))


def format_storage_error(error: BaseException, storage_options: Mapping | None) -> str:
    """The message of `error`, without URL credentials or the secrets in `storage_options`."""
    text = redact_urls(str(error)) or type(error).__name__
    for secret in sorted(_find_secrets(storage_options), key=len, reverse=True):
        text = text.replace(secret, "***")
    return text


@contextmanager
def wrap_storage_errors(message: str, storage_options: Mapping | None) -> Iterator[None]:
    """Raise any storage library's error as a `TallyboostError` that starts with `message`.

    The cause is not chained, since it may contain a secret from `storage_options`.
    """
    try:
        yield
    except (TallyboostError, MemoryError):
        raise
    except Exception as error:
        cause = format_storage_error(error, storage_options)
        raise TallyboostError(f"{redact_urls(message)}: {cause}") from None


def _find_secrets(option: object) -> Iterator[str]:
    if isinstance(option, str) and len(option) >= MIN_SECRET_LENGTH:
        yield from (option, repr(option)[1:-1])
    elif isinstance(option, Mapping):
        for name, value in option.items():
            if not (isinstance(value, str) and PUBLIC_OPTION_PATTERN.search(str(name))):
                yield from _find_secrets(value)
    elif isinstance(option, list | tuple):
        for value in option:
            yield from _find_secrets(value)


def to_local_path(path: str | os.PathLike, purpose: str) -> Path:
    """`path` with `~` expanded. Rejects a URL, which `Path` would accept, naming the `purpose`."""
    if not isinstance(path, str | os.PathLike):
        raise TallyboostError(f"Expected a path for the {purpose}, not a {type(path).__name__}.")
    if URL_SCHEME_PATTERN.match(text := os.fsdecode(path)):
        url = redact_urls(text)
        raise TallyboostError(f"The {purpose} needs a path on this machine, not {url}.")
    return Path(os.path.expanduser(text))


@contextmanager
def open_atomic(path: str | os.PathLike) -> Iterator[BinaryIO]:
    """Write `path` so that readers find either the old or the complete new file, even on a crash.

    As with an in-place write, a symbolic link is followed and the permissions are kept.
    """
    target = Path(os.path.realpath(path))
    temporary_path = target.parent / f".{uuid.uuid4().hex}.tmp"
    try:
        with temporary_path.open("wb") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(target, temporary_path)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target)
    finally:
        if temporary_path.exists():
            temporary_path.unlink()
