"""The single estimate of a row's memory, from which every batch size is derived."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from tallyboost.data.schema import FeatureSchema
from tallyboost.io.column_size import ColumnSize, get_stored_names
from tallyboost.io.fragment import Fragment, ScanOptions

VALUE_BYTES = 32  # per value of a batch, including the decoder's scratch memory and copies
FLOAT32_BYTES = 16  # likewise, for a value that stays a float32 or an element of a sparse row
KEY_BYTES = 8  # additional bytes per value, in a block
ROLE_BYTES = 48  # per row
DECODED_COPIES = 4  # of text, while it is decoded and hashed
OUTPUT_COPIES = 8  # of a result, while it is transposed and encoded as Parquet
MIN_BATCH_ROWS, MIN_BATCH_BYTES = 1024, 4 << 20  # a batch is never reduced below both

ColumnSizes = Mapping[str, ColumnSize]


@dataclass(frozen=True)
class RowSize:
    """The contents of one row, and its memory at each stage of reading."""

    value_count: int  # the number of columns in the schema
    float32_count: int  # how many of those are float32
    element_count: int  # in both lists of a sparse row
    text_bytes: int  # decoded
    output_bytes: int  # of the row's margins, predictions and `keep` columns
    stored_bytes: int  # of all columns, from the footers: a lower bound for unsampled files

    @property
    def decoding_bytes(self) -> int:
        """While the row is being decoded."""
        return self._add_text(VALUE_BYTES * max(self.value_count + self.element_count, 1))

    @property
    def buffered_bytes(self) -> int:
        """While the row is in the prefetch queue."""
        narrow_count = self.float32_count + self.element_count
        wide_count = max(self.value_count, 1) - self.float32_count
        return self._add_text(VALUE_BYTES * wide_count + FLOAT32_BYTES * narrow_count)

    @property
    def variable_input_bytes(self) -> int:
        """For text and sparse elements, which the length of a block does not bound."""
        return DECODED_COPIES * self.text_bytes + (FLOAT32_BYTES + KEY_BYTES) * self.element_count

    @property
    def variable_bytes(self) -> int:
        return self.variable_input_bytes + OUTPUT_COPIES * self.output_bytes

    @property
    def total_bytes(self) -> int:
        """From decoding the row to writing its results."""
        return (VALUE_BYTES + KEY_BYTES) * self.value_count + ROLE_BYTES + self.variable_bytes

    def _add_text(self, number_bytes: int) -> int:
        return max(
            number_bytes + DECODED_COPIES * self.text_bytes, DECODED_COPIES * self.stored_bytes
        )


def measure_columns(
    fragments: Sequence[Fragment],
    names: Collection[str],
    list_lengths: Mapping[str, int] | None = None,
) -> ColumnSizes:
    """The largest sampled size in `fragments` of each column in `names`.

    `list_lengths` has the lengths of the lists whose elements are among `names`.
    """
    fragments_by_class = defaultdict(list)
    for fragment in fragments if names else ():
        fragments_by_class[type(fragment)].append(fragment)
    options = ScanOptions(list(names), list_lengths or {})
    sizes: dict[str, ColumnSize] = {}
    for fragment_class, instances in fragments_by_class.items():
        for name, size in fragment_class.measure_columns(instances, options):
            sizes[name] = ColumnSize(*map(max, size, sizes.get(name, size)))
    return sizes


def measure_schema_columns(fragments: Sequence[Fragment], schema: FeatureSchema) -> ColumnSizes:
    """The sizes in `fragments` of the text and sparse columns of `schema`, if it has any."""
    names = [*sorted(schema.text_features), *schema.sparse_columns]
    return measure_columns(fragments, names, schema.list_lengths)


def estimate_row_size(
    schema: FeatureSchema,
    sizes: ColumnSizes,
    output_bytes: int = 0,
    fragments: Sequence[Fragment] = (),
) -> RowSize:
    """The size of a row of `schema` that has measured `sizes`, and `output_bytes` of results.

    The stored size of `fragments` is a lower bound.
    """
    text_columns = get_stored_names(schema.text_features) & sizes.keys()
    return RowSize(
        value_count=len(schema.columns),
        float32_count=int((schema.numeric_dtypes == "float32").sum()),
        element_count=sum(sizes[n].element_count for n in schema.sparse_columns if n in sizes),
        text_bytes=sum(sizes[name].decoded_bytes for name in text_columns),
        output_bytes=output_bytes,
        stored_bytes=max((fragment.row_bytes for fragment in fragments), default=0),
    )


def count_batch_rows(available_bytes: int, row_bytes: int) -> int:
    """How many rows of `row_bytes` to process together in `available_bytes`."""
    row_bytes = max(row_bytes, 1)
    return max(available_bytes // row_bytes, min(MIN_BATCH_ROWS, MIN_BATCH_BYTES // row_bytes), 1)
