"""Formats names, durations and HTML for display."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from tallyboost.console import escape_unprintable

if TYPE_CHECKING:
    import jinja2

MAX_NAME_LENGTH = 60


def truncate_name(name: object, max_length: int = MAX_NAME_LENGTH) -> str:
    """Shorten `name` to `max_length` in the middle: column names often differ only at one end."""
    text, half = escape_unprintable(name), max_length // 2
    return text if len(text) <= max_length else f"{text[:half]}…{text[1 - half :]}"


def format_duration(seconds: float) -> str:
    """Format `seconds` in at most two units, as in "3 min 20 s"."""
    if seconds < 59.5:
        return f"{seconds:.1f} s" if seconds < 9.95 else f"{seconds:.0f} s"
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes} min {seconds} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def render_template(template: str, **variables: object) -> str:
    """Render templates/`template`.html, escaping all `variables`."""
    return _get_environment().get_template(f"{template}.html").render(variables)


@functools.cache
def _get_environment() -> jinja2.Environment:
    import jinja2

    loader = jinja2.PackageLoader("tallyboost.monitor")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    environment.filters |= {"duration": format_duration, "truncate_name": truncate_name}
    return environment
