"""Subscriptions to the events that workers emit."""

from concurrent.futures import ThreadPoolExecutor

from tallyboost.engine import events
from tallyboost.engine.events import Event


def emit_on_other_thread(*args):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(events.emit, *args).result()


def test_job_handlers_receive_only_their_own_thread_and_job():
    outer, inner = [], []
    with events.subscribe_job({Event.PHASE_STARTED: outer.append}):
        assert events.has_handler(Event.PHASE_STARTED)
        assert not events.has_handler(Event.TRAINING_SCORED)
        events.emit(Event.PHASE_STARTED, "sketch")
        emit_on_other_thread(Event.PHASE_STARTED, "other thread")
        with events.subscribe_job({Event.PHASE_STARTED: inner.append}):
            events.emit(Event.PHASE_STARTED, "nested job")
        events.emit(Event.PHASE_STARTED, "bin")
    events.emit(Event.PHASE_STARTED, "after the job")
    assert (outer, inner) == (["sketch", "bin"], ["nested job"])


def test_process_handlers_receive_every_thread_until_unsubscribed():
    phases = []
    events.subscribe(Event.PHASE_STARTED, phases.append)
    try:
        emit_on_other_thread(Event.PHASE_STARTED, "sketch")
        with events.subscribe_job({}):
            events.emit(Event.PHASE_STARTED, "bin")
    finally:
        events.unsubscribe(Event.PHASE_STARTED, phases.append)
    events.emit(Event.PHASE_STARTED, "train")
    assert phases == ["sketch", "bin"]
    assert not events.has_handler(Event.PHASE_STARTED)
