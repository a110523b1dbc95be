"""Bit-packs int64 values for transfer, in packs of 64 that each have their minimal bit width.

In the kernels, a work item is a pack of the int64 `matrix[:, begin:end]`. `widths` is uint8
(pack_count,), `word_ends` is its int64 cumulative sum, and `words` is a uint64 vector.
"""

from __future__ import annotations

import numpy as np

from tallyboost.devices import Device
from tallyboost.devices.primitives import Array, Scalar, WorkRange, iter_thread_items, kernel

PACK_SIZE = 64  # values, so that a pack of w-bit values takes exactly w words
PackedIntegers = tuple[np.ndarray, np.ndarray]  # each pack's bit width, and all the words
u = np.uint64


def zigzag_encode(value: Scalar) -> Scalar:
    """Map a `value` of 0, -1, 1, -2 ... to 0, 1, 2, 3 ..., so that small values have few bits."""
    return (u(value) << u(1)) ^ u(value >> 63)


def locate_pack(pack: int, begin: int, end: int) -> tuple[int, int, int]:
    """Return the row, start column and stop column of `pack`, within columns `begin` to `end`."""
    packs_per_row = (end - begin + PACK_SIZE - 1) // PACK_SIZE
    row = pack // packs_per_row
    start = begin + (pack - row * packs_per_row) * PACK_SIZE
    return row, start, min(start + PACK_SIZE, end)


@kernel
def compute_bit_widths(span: WorkRange, matrix: Array, begin: int, end: int, widths: Array) -> None:
    """Write the bit width of each pack of `matrix` to `widths`."""
    for pack in iter_thread_items(span):
        row, start, stop = locate_pack(pack, begin, end)
        values, bit_union, width = matrix[row, start:stop], u(0), 0
        for index in range(len(values)):
            bit_union |= zigzag_encode(values[u(index)])
        for level in range(6):
            if bit_union >> u(32 >> level):
                bit_union >>= u(32 >> level)
                width += 32 >> level
        widths[pack] = width + np.int64(bit_union)


@kernel
def pack_words(
    span: WorkRange,
    matrix: Array,
    begin: int,
    end: int,
    widths: Array,
    word_ends: Array,
    words: Array,
) -> None:
    """Encode each pack of `matrix` into `words`."""
    for pack in iter_thread_items(span):
        row, start, stop = locate_pack(pack, begin, end)
        values, width = matrix[row, start:stop], u(widths[pack])
        word_index, word, bit_offset = u(word_ends[pack]) - width, u(0), u(0)
        for index in range(len(values) if width else 0):
            value = zigzag_encode(values[u(index)])
            word |= value << bit_offset
            words[word_index] = word
            is_full = (bit_offset + width) >> u(6)
            word = (value >> u(1)) >> (u(63) - bit_offset) if is_full else word
            word_index, bit_offset = word_index + is_full, (bit_offset + width) & u(63)
        for index in range(
            word_index, u(word_ends[pack])
        ):  # only a row's last, partial pack has any
            words[index], word = word, u(0)


@kernel
def unpack_words(
    span: WorkRange,
    words: Array,
    widths: Array,
    word_ends: Array,
    add: bool,
    matrix: Array,
    begin: int,
    end: int,
) -> None:
    """Decode `words` into `matrix`: added to its values if `add`, else overwriting them."""
    for pack in iter_thread_items(span):
        row, start, stop = locate_pack(pack, begin, end)
        values, width = matrix[row, start:stop], u(widths[pack])
        first_word, mask = u(word_ends[pack]) - width, ~u(0) >> (u(64) - width) if width else u(0)
        for index in range(len(values)):
            bit = u(index) * width
            word_index, bit_offset = first_word + (bit >> u(6)), bit & u(63)
            encoded = (
                words[word_index] >> bit_offset
                | (words[word_index + u(1)] << u(1)) << (u(63) - bit_offset)
            ) & mask
            value = np.int64(encoded >> u(1)) ^ -np.int64(encoded & u(1))
            values[u(index)] = values[u(index)] + value if add else value


def pack_columns(device: Device, matrix: Array, begin: int, end: int) -> PackedIntegers:
    """Pack the int64 `matrix[:, begin:end]` on `device`, and return it in host memory."""
    xp, pack_count = device.xp, len(matrix) * -(-(end - begin) // PACK_SIZE)
    widths = xp.empty(pack_count, np.uint8)
    device.run_kernel(
        compute_bit_widths, pack_count, matrix, begin, end, widths, cost=PACK_SIZE // 8
    )
    word_ends = xp.cumsum(widths, dtype=np.int64)
    words = xp.empty(
        (int(word_ends[-1]) if pack_count else 0) + 2, np.uint64
    )  # unpacking reads ahead
    words[-2:] = 0
    device.run_kernel(
        pack_words, pack_count, matrix, begin, end, widths, word_ends, words, cost=PACK_SIZE
    )
    return device.to_host(widths), device.to_host(words)


def unpack_columns(
    device: Device, packed: PackedIntegers, matrix: Array, begin: int, end: int, add: bool
) -> None:
    """Unpack `packed` into `matrix[:, begin:end]`: added to it if `add`, else overwriting it."""
    widths, words = map(device.xp.asarray, packed)
    word_ends = device.xp.cumsum(widths, dtype=np.int64)
    device.run_kernel(
        unpack_words, len(widths), words, widths, word_ends, add, matrix, begin, end, cost=PACK_SIZE
    )
