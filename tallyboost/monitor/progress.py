"""The progress bar in a terminal or notebook."""

from __future__ import annotations

from tallyboost.console import get_output_stream, write_line
from tallyboost.monitor.formatting import format_duration
from tallyboost.monitor.status import JobStatus

PHASE_LABELS = {
    "start": "starting",
    "sketch": "reading",
    "bin": "binning",
    "train": "training",
    "recover": "recovering",
}
_FORMAT = "{desc:<10} {percentage:3.0f}%|{bar:20}| {unit}"


class ProgressBar:
    """A text bar, even in a notebook, where a widget needs an extension and is not saved."""

    def __init__(self) -> None:
        from tqdm import tqdm

        stream = get_output_stream()
        self._bar = tqdm(
            total=1, desc="starting", unit="", bar_format=_FORMAT, file=stream, dynamic_ncols=True
        )
        self._objective = None

    def update(self, status: JobStatus) -> None:
        """Redraw the bar from `status`."""
        if status["objective"] != self._objective:
            self._objective = status["objective"]
            write_line(f"objective {self._objective}, {status['features']} features")
        bar, phase = self._bar, status["phase"]
        bar.n = 1 if phase == "finished" else status["phase_done"]
        bar.desc, bar.unit = PHASE_LABELS.get(phase, phase), _format_details(status)
        bar.refresh()

    def close(self) -> None:
        self._bar.close()


def _format_details(status: JobStatus) -> str:
    details = [f"{status['round']}/{status['rounds']}"] if status["round"] else []
    remaining, elapsed = status["seconds_left"], status["seconds"]
    details.append(f"{format_duration(remaining)} left" if remaining else format_duration(elapsed))
    for curve in status["curves"][-1:]:
        if (value := curve["values"][-1]) is not None:
            details.append(f"{curve['data']} {curve['metric']} {value:.5g}")
    return ", ".join(details)
