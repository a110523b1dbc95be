"""The errors that users see."""

import difflib
from collections.abc import Iterable


class TallyboostError(Exception):
    """A problem with the data, the parameters or the cluster. The message names the cause."""


class JobAbortedError(TallyboostError):
    """A job ended because a worker was lost or its task cancelled. Another attempt may succeed."""


def format_suggestion(name: object, candidates: Iterable[str]) -> str:
    """A sentence to append to an error, if one of `candidates` is similar to `name`."""
    matches = difflib.get_close_matches(str(name), list(candidates), n=1)
    return f" Did you mean {matches[0]!r}?" if matches else ""
