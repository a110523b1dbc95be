"""Scalar functions whose results do not depend on vectorization or on the machine."""

import numpy as np

from tallyboost.devices.primitives import Scalar

MAX_EXP_ARGUMENT = 87.0  # its exponential, and the inverse of that, are normal float32 values


def float_to_bits(value: Scalar) -> Scalar:
    """Reinterpret the float32 `value` as int32."""
    return np.float32(value).view(np.int32)


def bits_to_float(bits: Scalar) -> Scalar:
    """Reinterpret the int32 `bits` as float32."""
    return np.int32(bits).view(np.float32)


def pack_gradient_pair(gradient: Scalar, hessian: Scalar) -> Scalar:
    """Pack the float32 `gradient` (low half) and `hessian` (high half) into one int64."""
    return (np.int64(float_to_bits(hessian)) << 32) | np.int64(np.uint32(float_to_bits(gradient)))


def hash_uint32(word: Scalar) -> Scalar:
    """Hash the uint32 `word`. Every input bit affects every output bit."""
    word = np.uint32(word)
    word = np.uint32(np.uint32(word ^ (word >> np.uint32(16))) * np.uint32(0x7FEB352D))
    word = np.uint32(np.uint32(word ^ (word >> np.uint32(15))) * np.uint32(0x846CA68B))
    return np.uint32(word ^ (word >> np.uint32(16)))


def exp_negative(value: Scalar) -> Scalar:
    """Return exp(-value) in float32 for `value` >= 0, clamped to at least exp(-60).

    The C library's exp does not vectorize, and differs between versions.
    """
    power = np.float32(-60) if value > np.float32(60) else -value
    exponent = np.int32(power * np.float32(1.442695041) - np.float32(0.5))
    return exp_range_reduced(power, exponent)


def exp_clamped(value: Scalar) -> Scalar:
    """Return exp(value) in float32, clamped so that it neither overflows nor underflows."""
    value = min(max(value, np.float32(-MAX_EXP_ARGUMENT)), np.float32(MAX_EXP_ARGUMENT))
    exponent = np.int32(value * np.float32(1.442695041) + np.float32(127.5)) - 127
    return exp_range_reduced(value, exponent)


def exp_range_reduced(value: Scalar, exponent: Scalar) -> Scalar:
    """Return exp(value), where 2**exponent is the power of two nearest to the result."""
    # ln 2 in two parts, the first exact in 9 bits, keeps the remainder accurate.
    remainder = value - np.float32(exponent) * np.float32(0.693359375)
    remainder += np.float32(exponent) * np.float32(2.12194440e-4)
    series = np.float32(1 / 120) + remainder * np.float32(1 / 720)
    series = np.float32(1 / 24) + remainder * series
    series = np.float32(1 / 6) + remainder * series
    series = np.float32(0.5) + remainder * series
    series = np.float32(1) + remainder * series
    return (np.float32(1) + remainder * series) * bits_to_float((exponent + 127) << 23)


def sigmoid(margin: Scalar) -> Scalar:
    """Return 1 / (1 + exp(-margin)) in float32."""
    exponential = exp_negative(abs(margin))
    return (np.float32(1) if margin >= 0 else exponential) / (np.float32(1) + exponential)


def float_to_sort_key(value: Scalar) -> Scalar:
    """Map the float32 `value` monotonically to [0, 2**32). Both zeros have the same key."""
    bits = np.int64(float_to_bits(value))
    return (1 << 31) + (-(bits & 0x7FFFFFFF) if bits < 0 else bits)


def sort_key_to_float(key: Scalar) -> Scalar:
    """Invert `float_to_sort_key` for `key`."""
    magnitude = bits_to_float(abs(key - (1 << 31)))
    return -magnitude if key < 1 << 31 else magnitude
