"""A block of consecutive rows, encoded as keys on a device."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from tallyboost.data.sparse_rows import SparseRows
from tallyboost.devices.primitives import Array


def combine_weights(role_values: dict[str, Array]) -> Array | None:
    """Return each row's weight times its query's weight, or None if `role_values` has neither."""
    by_row, by_query = role_values.get("weight"), role_values.get("group_weight")
    return by_query if by_row is None else by_row if by_query is None else by_row * by_query


@dataclass
class Block:
    """A block of a shard, a slice of one, or a batch of blocks whose first is `index`."""

    index: int
    first_row: int
    row_count: int
    keys: list[Array]  # a (features, rows) matrix for each of `FeatureSchema.key_groups`
    category_keys: Array  # int64 (categorical features, rows)
    role_values: dict[str, Array]  # by role
    query_ids: pa.Array | None  # one per row
    sparse: SparseRows | None = None
    offsets: Sequence[int] = ()  # in a batch of blocks: the first row of each, then `row_count`

    @property
    def weights(self) -> Array | None:
        return combine_weights(self.role_values)

    def split_rows(self, max_rows: int) -> Iterator[Block]:
        """Yield consecutive slices of at most `max_rows` rows."""
        if self.row_count <= max_rows:
            yield self
            return
        for start in range(0, self.row_count, max_rows):
            stop = min(start + max_rows, self.row_count)
            yield Block(
                self.index,
                self.first_row + start,
                stop - start,
                [matrix[:, start:stop].copy() for matrix in self.keys],
                self.category_keys[:, start:stop].copy(),
                {role: values[start:stop] for role, values in self.role_values.items()},
                None if self.query_ids is None else self.query_ids[start:stop],
                self.sparse and SparseRows.concatenate([(self.sparse, start, stop)]),
            )
