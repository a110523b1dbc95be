"""Rejects naive timestamps for a feature whose training data is in a time zone other than UTC.

Naive timestamps are read as UTC, but for such a feature they may equally be local time.
"""

from __future__ import annotations

from collections.abc import Sequence

import pyarrow as pa

from tallyboost.data.dtypes import ArrowColumn, get_canonical_type
from tallyboost.exceptions import TallyboostError

UTC_NAMES = ("UTC", "ETC/UTC", "GMT", "ETC/GMT", "Z", "+00:00", "+0000", "-00:00")
TIME_ZONE_HINT = "Attach a time zone to the values, for example with pandas' tz_localize."


def is_naive_timestamp(column_type: pa.DataType) -> bool:
    """Return whether `column_type` is a date, or a timestamp without a time zone."""
    column_type = get_canonical_type(column_type)
    return pa.types.is_date(column_type) or getattr(column_type, "tz", "") is None


def requires_time_zone(name: str, types: Sequence[tuple[str, pa.DataType]]) -> bool:
    """Return whether column `name`, with these `types` by source, has a zone other than UTC."""
    zones = {
        getattr(get_canonical_type(column_type), "tz", None) or "UTC": source
        for source, column_type in types
    }
    zone = next((zone for zone in zones if zone.upper() not in UTC_NAMES), None)
    for source, column_type in types if zone else ():
        if is_naive_timestamp(column_type):
            raise TallyboostError(
                f"Column {name!r} has the time zone {zone} in {zones[str(zone)]}, but no time "
                f"zone in {source}. {TIME_ZONE_HINT}"
            )
    return zone is not None


def reject_naive_times(column: ArrowColumn, name: str, source: str) -> None:
    """Raise if `column`, called `name` in `source`, has timestamps without a time zone."""
    if is_naive_timestamp(column.type) and column.null_count < len(column):
        raise TallyboostError(
            f"Column {name!r} of {source} has no time zone, but had one other than UTC in "
            f"training, so its values could be local time or UTC. {TIME_ZONE_HINT}"
        )
