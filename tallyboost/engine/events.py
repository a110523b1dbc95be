"""Named events that workers emit during a job.

The monitor subscribes to collect metrics, and tests subscribe to block a worker at an exact point.
Handlers run synchronously on the emitting thread, and their exceptions propagate to the emitter.
Without a handler, an event costs two dictionary lookups.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import MappingProxyType


class Event(enum.StrEnum):
    """Each comment lists the positional arguments that the event's handlers receive."""

    PHASE_STARTED = enum.auto()  # phase: "sketch", "bin" or "train"
    COUNTER_INCREMENTED = enum.auto()  # counter name, amount
    TRAINING_SCORED = enum.auto()  # round number, {metric name: value or this worker's sums}
    JOB_STARTED = enum.auto()  # the worker's transport
    MESSAGE_SENDING = enum.auto()  # size in bytes of a message to a peer
    PAGE_STORE_TRANSFERRED = enum.auto()  # id of the new attempt; emitted on the event loop
    # The rest have no arguments. They mark the points at which tests inject faults.
    BLOCK_READ = enum.auto()
    ENTRIES_AGGREGATED = enum.auto()
    ROWS_SHUFFLED = enum.auto()
    DATASET_BINNED = enum.auto()
    LEARNER_INITIALIZED = enum.auto()
    PAGES_PROCESSED = enum.auto()  # one pass of a tree's growth
    SPLITS_REDUCED = enum.auto()
    TREES_GROWN = enum.auto()
    ROUND_SCORED = enum.auto()
    TRAINING_FINISHED = enum.auto()


Handler = Callable[..., object]

# Tuples are replaced, never mutated, so `emit` needs no lock.
_process_handlers: dict[Event, tuple[Handler, ...]] = {}
_job_handlers = ContextVar[Mapping[Event, Handler]]("job_handlers", default=MappingProxyType({}))


def emit(event: Event, *args: object) -> None:
    """Call the handlers of `event` with `args`: the current job's, then the process-wide ones."""
    if job_handler := _job_handlers.get().get(event):
        job_handler(*args)
    for handler in _process_handlers.get(event, ()):
        handler(*args)


def has_handler(event: Event) -> bool:
    """Return whether `event` is handled, so that an emitter can skip computing its arguments."""
    return event in _job_handlers.get() or bool(_process_handlers.get(event))


@contextmanager
def subscribe_job(handlers: Mapping[Event, Handler]) -> Iterator[None]:
    """Send the calling thread's events to `handlers`, instead of to those of any enclosing job."""
    token = _job_handlers.set(handlers)
    try:
        yield
    finally:
        _job_handlers.reset(token)


def subscribe(event: Event, handler: Handler) -> None:
    """Call `handler` whenever any thread of this process emits `event`.

    A test passes this to `Client.run`, with a `handler` that blocks, to pause a worker's job.
    """
    _process_handlers[event] = (*_process_handlers.get(event, ()), handler)


def unsubscribe(event: Event, handler: Handler) -> None:
    """Remove a `handler` that `subscribe` added for `event`."""
    _process_handlers[event] = tuple(h for h in _process_handlers.get(event, ()) if h != handler)
