"""Classifies the values of text columns, and matches numbers, booleans and times to categories."""

from __future__ import annotations

import contextlib
import datetime
import math
from collections import defaultdict
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc

from tallyboost.data.dtypes import infer_dtype
from tallyboost.data.text_parsing import NULL_TEXTS, parse_texts
from tallyboost.data.values import compute_value_ids

DATE_FORMAT = "%Y-%m-%d"
MISSING_PLACEHOLDERS = (*NULL_TEXTS, "?", "-", "--", ".", "[]", "missing", "unknown")
TEXT_SAMPLE_SIZE = 8  # values that are matched first, which excludes every pattern for most columns

_DECIMAL = r"(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?"
_COMMA_GROUPED = r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?"
_SPACE_GROUPED = r"[1-9]\d{0,2}([ '\x{a0}\x{202f}]\d{3})+([.,]\d*)?"
_DECIMAL_COMMA = r"(\d+|[1-9]\d{0,2}(\.\d{3})+),\d+([eE][-+]?\d{1,3})?"
_UNIT = r"[$€£¥%]"
_MAGNITUDE = f"{_DECIMAL}|{_COMMA_GROUPED}|{_SPACE_GROUPED}|{_DECIMAL_COMMA}"
_ELEMENT = rf"((np\.\w+\()?([-+]?({_DECIMAL}|inf)|nan)\)?|None|\.\.\.)"
TEXT_PATTERNS = {
    "number": rf"^[-+]?({_UNIT} ?)?({_MAGNITUDE}|(?i:inf|infinity))( ?{_UNIT})?$",
    "list": rf"^\[\s*{_ELEMENT}([,\s]+{_ELEMENT})*\s*\]$",
    "date": r"^\d{4}-\d\d-\d\d$",
}


@dataclass(frozen=True)
class TextStatistics:
    """Properties of the distinct values of a text column. Merging is independent of order."""

    patterns: frozenset[str] = frozenset(TEXT_PATTERNS)  # matched by all values but placeholders
    example: str | None = None  # the minimum fraction, list or date, if `patterns` is not empty
    digit_counts: frozenset[int] = frozenset()  # lengths of the values that are all digits
    padded_widths: frozenset[int] = frozenset()  # lengths of those with a leading zero

    def merge(self, other: TextStatistics) -> TextStatistics:
        """Return the statistics of the values of both `self` and `other`."""
        patterns = self.patterns & other.patterns
        examples = filter(None, (self.example, other.example) if patterns else ())
        return TextStatistics(
            patterns,
            min(examples, default=None),
            self.digit_counts | other.digit_counts,
            self.padded_widths | other.padded_widths,
        )

    @property
    def category_format(self) -> str | None:
        """The format that reproduces every value that is an integer, or all values as dates."""
        if self.patterns == {"date"}:
            return DATE_FORMAT
        if not self.padded_widths:
            return "%d" if self.digit_counts else None
        width = min(self.digit_counts)
        return f"%0{width}d" if self.padded_widths == {width} else None


def compute_text_statistics(distinct: pa.Array, patterns: frozenset[str]) -> TextStatistics:
    """Summarize `distinct`, a large_binary array without nulls. Only `patterns` are tested."""
    texts = distinct.view(pa.large_string())
    is_digits = pc.ascii_is_decimal(texts)
    digit_counts = padded_widths = frozenset[int]()
    if is_digits.true_count:
        digits = texts if is_digits.true_count == len(texts) else texts.filter(is_digits)
        lengths = pc.binary_length(digits)
        digit_counts = frozenset(pc.min_max(lengths).as_py().values())
        padded_lengths = lengths.filter(pc.starts_with(digits, "0")).unique()
        padded_widths = frozenset(padded_lengths.to_pylist()) - {1}
        patterns &= {"number"}
    example = None
    if patterns and is_digits.false_count:
        others = texts.filter(pc.invert(is_digits)) if is_digits.true_count else texts
        patterns, _ = _match_patterns(others[:TEXT_SAMPLE_SIZE], patterns)
        if patterns:
            patterns, example = _match_patterns(others, patterns)
    return TextStatistics(patterns, example, digit_counts, padded_widths)


def _match_patterns(texts: pa.Array, patterns: frozenset[str]) -> tuple[frozenset[str], str | None]:
    """The patterns that all of `texts` match, and an example."""
    # Ids such as "-17" and "17.0" may have millions of distinct values, so they skip the regex.
    stripped = pc.ascii_rtrim(pc.ascii_rtrim(pc.ascii_ltrim(texts, "-"), "0"), ".")
    if (is_integer := pc.ascii_is_decimal(stripped)).true_count:
        texts, patterns = texts.filter(pc.invert(is_integer)), patterns & {"number"}
    texts = pc.ascii_trim_whitespace(texts)
    is_placeholder = pc.is_in(pc.ascii_lower(texts), pa.array(MISSING_PLACEHOLDERS, texts.type))
    texts = texts.filter(pc.invert(is_placeholder))
    patterns = frozenset(
        name
        for name in patterns
        if not pc.match_substring_regex(texts, TEXT_PATTERNS[name]).false_count
    )
    if patterns == {"number"}:
        texts = _filter_fractions(texts)
    return patterns, pc.min(texts).as_py() if patterns else None


def _filter_fractions(numbers: pa.Array) -> pa.Array:
    """Return the non-integers in `numbers`, which all match TEXT_PATTERNS["number"]."""
    texts = pc.replace_substring_regex(numbers, r"[^\w.,+-]", "")
    has_decimal_comma = pc.and_not(
        pc.match_substring(texts, ","), pc.match_substring_regex(texts, f"^[-+]?{_COMMA_GROUPED}$")
    )
    swapped = pc.replace_substring(pc.replace_substring(texts, ".", ""), ",", ".")
    texts = pc.if_else(has_decimal_comma, swapped, pc.replace_substring(texts, ",", ""))
    values = texts.cast(pa.float64())
    return numbers.filter(pc.not_equal(values, pc.floor(values)))


class CategoryMismatchError(ValueError):
    """The value at `index` has no unique category. The message is the cause."""

    def __init__(self, index: int, cause: str) -> None:
        super().__init__(cause)
        self.index = index


@dataclass(frozen=True)
class TextCategories:
    """The categories of a feature that was trained on text."""

    names: tuple[str, ...] = ()  # the categories that the model stores as text
    is_hashed: bool = False  # whether it stores other categories only as keys
    hashed_format: str | None = None  # their `TextStatistics.category_format`, if they have one
    _indexes: dict = field(default_factory=dict, init=False, compare=False, repr=False)  # by dtype

    def match_values(self, distinct: pa.Array) -> pa.Array:
        """Return the large_binary category of each value in `distinct`, which has no nulls."""
        text_format = self.hashed_format if self.is_hashed else self._names_format
        if text_format == "%d" and self.is_hashed and pa.types.is_integer(distinct.type):
            return distinct.cast(pa.large_string()).cast(pa.large_binary())
        names_by_id, categories = self._get_index(str(infer_dtype(distinct.type))), []
        for index, value_id in enumerate(compute_value_ids(distinct).to_pylist()):
            names = names_by_id.get(value_id, ())
            if len(names) > 1:
                cause = f", where the categories {names[0]!r} and {names[1]!r} both equal it"
                raise CategoryMismatchError(index, cause)
            category = names[0] if names else _format_value(distinct[index], text_format)
            if category is None and (self.is_hashed or not names_by_id):
                raise CategoryMismatchError(index, ", whose text format for such values is unknown")
            categories.append(category or str(distinct[index]))
        return pa.array(categories, pa.large_binary())

    @cached_property
    def _names_format(self) -> str | None:
        names = [name.encode(errors="surrogateescape") for name in self.names]
        distinct = pa.array(names, pa.large_binary())
        return compute_text_statistics(distinct, frozenset(TEXT_PATTERNS)).category_format

    def _get_index(self, dtype: str) -> dict[int, list[str]]:
        """Return the names that parse as `dtype`, by value id."""
        if dtype not in self._indexes:
            names_by_id = defaultdict(list)
            for name in sorted(self.names):
                with contextlib.suppress(ValueError):
                    parsed = parse_texts(pa.array([name]), dtype)
                    if (value_id := compute_value_ids(parsed)[0].as_py()) is not None:
                        names_by_id[value_id].append(name)
            self._indexes[dtype] = dict(names_by_id)
        return self._indexes[dtype]


def _format_value(scalar: pa.Scalar, text_format: str | None) -> str | None:
    """Format `scalar`, or return None if `text_format` does not apply to it."""
    if text_format is None:
        return None
    value = scalar.as_py()
    if text_format != DATE_FORMAT:
        is_number = isinstance(value, int | float | Decimal) and math.isfinite(value)
        return text_format % int(value) if is_number and value == int(value) else None
    if isinstance(value, datetime.datetime):
        return value.date().isoformat() if value.time() == datetime.time() else None
    return value.isoformat() if isinstance(value, datetime.date) else None
