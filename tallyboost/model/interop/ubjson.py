"""Encodes the subset of UBJSON that XGBoost reads: 64-bit lengths and 32-bit floats."""

from __future__ import annotations

import numpy as np

UBJSON_TYPE_MARKERS = {"uint8": b"U", "int32": b"l", "int64": b"L", "float32": b"d"}


def encode_ubjson(value: dict | list | np.ndarray | str | int) -> bytes:
    """Encode `value`. A one-dimensional NumPy array becomes a typed array."""
    if isinstance(value, dict):
        members = (_encode_string(key) + encode_ubjson(item) for key, item in value.items())
        return b"{" + b"".join(members) + b"}"
    if isinstance(value, list):
        return b"[#" + encode_ubjson(len(value)) + b"".join(map(encode_ubjson, value))
    if isinstance(value, np.ndarray):
        header = b"[$" + UBJSON_TYPE_MARKERS[value.dtype.name] + b"#" + encode_ubjson(len(value))
        return header + value.astype(value.dtype.newbyteorder(">")).tobytes()
    if isinstance(value, str):
        return b"S" + _encode_string(value)
    return b"L" + value.to_bytes(8, "big", signed=True)


def _encode_string(text: str) -> bytes:
    data = text.encode()
    return encode_ubjson(len(data)) + data
