"""Parses text that is provided for a feature of numbers, booleans or times."""

from __future__ import annotations

import contextlib
import re
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc

# Compared in lower case, after trimming.
NULL_TEXTS = ("", "na", "n/a", "#n/a", "<na>", "nan", "nat", "none", "null", "\\n")
DURATION_PATTERN = re.compile(
    r"(?:(-?\d+) days?,? \+?)?(\d\d?):([0-5]\d)(?::([0-5]\d(?:\.\d{1,9})?))?"
)
MAX_EXACT_INTEGER = 2**53  # in a float64


def parse_texts(texts: pa.Array, dtype: str) -> pa.Array:
    """Parse `texts` as values of `dtype`. Raises ValueError for invalid text."""
    texts = pc.utf8_trim_whitespace(texts.cast(pa.large_string()))
    is_null = pc.is_in(pc.ascii_lower(texts), pa.array(NULL_TEXTS, texts.type))
    texts = pc.if_else(is_null, pa.scalar(None, texts.type), texts)
    if dtype == "timestamp":
        return _parse_timestamps(texts)
    if dtype == "duration":
        return pa.array(map(_parse_nanoseconds, texts.to_pylist()), pa.duration("ns"))
    return _parse_numbers(pc.ascii_lower(texts))


def can_parse(texts: pa.Array, dtype: str) -> bool:
    """Return whether all of `texts` parse as `dtype`."""
    try:
        parse_texts(texts, dtype)
    except ValueError:
        return False
    return True


def _parse_numbers(texts: pa.Array) -> pa.Array:
    for word, digit in (("false", "0"), ("true", "1")):
        texts = pc.if_else(pc.equal(texts, word), pa.scalar(digit, texts.type), texts)
    floats = texts.cast(pa.float64())  # first, since the integer casts also accept hexadecimal
    for integer_type in (pa.int64(), pa.uint64()):
        with contextlib.suppress(pa.ArrowInvalid):
            return texts.cast(integer_type)
    if (pc.max(pc.abs(floats)).as_py() or 0) >= MAX_EXACT_INTEGER:
        with contextlib.suppress(pa.ArrowException, TypeError):  # infinite, or over 76 digits
            return pa.array([text and Decimal(text) for text in texts.to_pylist()])
    return floats


def _parse_timestamps(texts: pa.Array) -> pa.Array:
    """ISO 8601. Either every value has a UTC offset or none has."""
    for unit, time_zone in (("us", None), ("ns", None), ("us", "UTC")):
        with contextlib.suppress(pa.ArrowInvalid):
            return texts.cast(pa.timestamp(unit, time_zone))
    return texts.cast(pa.timestamp("ns", "UTC"))


def _parse_nanoseconds(text: str | None) -> int | None:
    """A time of day, or a duration as pandas and `datetime.timedelta` format it."""
    if text is None:
        return None
    if match := DURATION_PATTERN.fullmatch(text):
        days, hours, minutes, seconds = (Decimal(part or 0) for part in match.groups())
        nanoseconds = int((((days * 24 + hours) * 60 + minutes) * 60 + seconds) * 10**9)
        if abs(nanoseconds) < 2**63:
            return nanoseconds
    raise ValueError(f"{text!r} is not a duration")
