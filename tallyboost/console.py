"""Text output to a terminal or notebook."""

from __future__ import annotations

import sys
from typing import TextIO


def escape_unprintable(text: object) -> str:
    """Escape the control characters in `text`, which a terminal would interpret."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def is_notebook() -> bool:
    return "ipykernel" in sys.modules


def is_interactive() -> bool:
    return is_notebook() or (sys.stderr is not None and sys.stderr.isatty())


def get_output_stream() -> TextIO:
    return sys.stdout if is_notebook() else sys.stderr


def write_line(line: str) -> None:
    """Write `line` above any progress bar."""
    from tqdm import tqdm

    tqdm.write(line, file=get_output_stream())
