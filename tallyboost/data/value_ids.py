"""Maps a value to an int64 id that is independent of its type. See docs/model-format.md.

An integer within int64 is its own id. A fraction that a float64 represents has that float's bits.
Any other number has the 64-bit FNV-1a hash of its decimal digits.
"""

from __future__ import annotations

import contextlib
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tallyboost.devices.cache import njit_cached

INT64_LIMIT = 2.0**63
# Multiples of 1/16 have at most four decimal digits after the point, so they are taken literally.
LITERAL_DENOMINATOR = 16


def hash_digits(values: pa.Array | np.ndarray | list[str]) -> np.ndarray:
    """Return the ids of `values`: integers or digit strings that no int64 or float64 represents."""
    return hash_texts(pa.array(values).cast(pa.large_string())).view(np.int64)


def compute_unsigned_ids(values: np.ndarray) -> np.ndarray:
    """Return the ids of the uint64 `values`."""
    ids = values.astype(np.int64)
    if (is_large := ids < 0).any():
        ids[is_large] = hash_digits(values[is_large])
    return ids


def compute_float_ids(values: np.ndarray) -> np.ndarray:
    """Return the ids of the float64 `values`. The ids of NaNs are unspecified."""
    is_integer = values == np.floor(values)
    fits_int64 = is_integer & (values >= -INT64_LIMIT) & (values < INT64_LIMIT)
    ids = np.where(fits_int64, values, 0).astype(np.int64)
    if len(others := np.flatnonzero(~fits_int64 & ~np.isnan(values))):
        ids[others] = _shorten_float32(values[others]).view(np.int64)
        if len(large := others[is_integer[others] & np.isfinite(values[others])]):
            distinct, inverse = np.unique(values[large], return_inverse=True)
            ids[large] = hash_digits([str(int(value)) for value in distinct])[inverse]
    return ids


def _shorten_float32(values: np.ndarray) -> np.ndarray:
    """Replace each upcast float32 by its shortest decimal: 0.10000000149011612 becomes 0.1."""
    with np.errstate(over="ignore"):
        narrow, scaled = values.astype(np.float32), values * LITERAL_DENOMINATOR
    if (is_upcast := (narrow == values) & (scaled != np.floor(scaled))).any():
        distinct, inverse = np.unique(narrow[is_upcast], return_inverse=True)
        shortest = pa.array(distinct).cast(pa.string()).cast(pa.float64()).to_numpy()
        values[is_upcast] = shortest[inverse]
    return values


def compute_decimal_ids(column: pa.Array) -> pa.Array:
    """Return the ids of the decimal `column`."""
    column = widen_decimals(column)
    with contextlib.suppress(pa.ArrowInvalid):  # a fraction, or an integer beyond int64
        return column.cast(pa.int64())
    encoded = column.dictionary_encode()
    texts = _format_decimals(encoded.dictionary)
    floats, ids = texts.cast(pa.float64()), hash_digits(texts)
    is_fraction = pc.match_substring(texts, ".").to_numpy(zero_copy_only=False)
    if is_fraction.any():
        round_trips = pc.equal(_extract_digits(texts), _extract_digits(floats.cast(texts.type)))
        is_float = is_fraction & round_trips.to_numpy(zero_copy_only=False)
        ids[is_float] = compute_float_ids(floats.to_numpy()[is_float])
    magnitudes = np.abs(floats.to_numpy())
    fits_int64 = ~is_fraction & (magnitudes < INT64_LIMIT)
    for index in np.flatnonzero(~is_fraction & (magnitudes == INT64_LIMIT)):
        fits_int64[index] = -(2**63) <= int(texts[index].as_py()) < 2**63
    ids[fits_int64] = texts.filter(fits_int64).cast(pa.int64()).to_numpy()
    return pa.array(ids).take(encoded.indices)


def widen_decimals(column: pa.Array) -> pa.Array:
    """Cast a decimal32 or decimal64 `column`, which few Arrow kernels accept, to decimal128."""
    is_narrow = pa.types.is_decimal(column.type) and column.type.bit_width < 128
    return column.cast(pa.decimal128(18, column.type.scale)) if is_narrow else column


def _format_decimals(decimals: pa.Array) -> pa.Array:
    """Positional notation without trailing zeros after the point, whatever the scale."""
    texts = decimals.cast(pa.large_string())
    if pc.any(has_exponent := pc.match_substring(texts, "E")).as_py():
        expanded = [format(Decimal(text), "f") for text in texts.filter(has_exponent).to_pylist()]
        texts = pc.replace_with_mask(texts, has_exponent, pa.array(expanded, texts.type))
    return pc.ascii_rtrim(pc.ascii_rtrim(texts, "0"), ".") if decimals.type.scale > 0 else texts


def _extract_digits(texts: pa.Array) -> pa.Array:
    """The significant digits, without sign, point or exponent."""
    return pc.ascii_trim(pc.replace_substring_regex(texts, r"[-.]|e.*", ""), "0")


def hash_texts(texts: pa.Array) -> np.ndarray:
    """Return the uint64 FNV-1a hashes of `texts`, a large_binary or large_string without nulls."""
    _, offset_buffer, data = texts.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64)[texts.offset : texts.offset + len(texts) + 1]
    return _hash_bytes(offsets.copy(), np.frombuffer(data or b"", np.uint8).copy())


@njit_cached(nogil=True)
def _hash_bytes(offsets: np.ndarray, data: np.ndarray) -> np.ndarray:
    hashes = np.empty(len(offsets) - 1, np.uint64)
    for index in range(len(hashes)):
        state = np.uint64(0xCBF29CE484222325)
        for byte in data[offsets[index] : offsets[index + 1]]:
            state = (state ^ np.uint64(byte)) * np.uint64(0x100000001B3)
        hashes[index] = state
    return hashes
