"""The tallyboost page of Dask's dashboard.

User-provided names appear only in escaped HTML, because Bokeh interprets TeX in other text.
"""

from __future__ import annotations

import math
import statistics
import time
from importlib.resources import files
from typing import Any

from bokeh import models
from bokeh.document import Document
from bokeh.layouts import column, row
from bokeh.plotting import figure
from distributed import Scheduler

from tallyboost.monitor import _compat
from tallyboost.monitor.curves import Curve
from tallyboost.monitor.formatting import render_template
from tallyboost.monitor.progress import PHASE_LABELS
from tallyboost.monitor.status import TERMINAL_PHASES, JobSource, JobStatus, WorkerStatus

REFRESH_INTERVAL_MS = 500
CURRENT_JOB_OPTION = "newest"
CHARTS_PER_ROW = 2
STRAGGLER_RATIO = 1.25  # relative to the median worker's utilization
MAX_LISTED_WORKERS = 32
TRAINING_COLOR = "#8a94a3"
VALIDATION_COLORS = ("#2563c9", "#e08a1e", "#1a9a6c", "#9257c9", "#c9478a", "#1c9bb5")
RECOVERY_STYLE = {"dimension": "height", "line_color": "#cf3f3f", "line_dash": "dashed"}
STRETCH_WIDTH: dict[str, Any] = {"sizing_mode": "stretch_width"}
DASHBOARD_CSS = files("tallyboost.monitor").joinpath("templates/page.css").read_text()

ChartKey = tuple[str, str, int]  # job id, metric and curve count


def add_dashboard_page(scheduler: Scheduler, route: str, source: JobSource) -> bool:
    """Show the jobs of `source` at `route`. Returns False if `scheduler` has no dashboard."""

    def populate_document(document: Document) -> None:
        page = DashboardPage(source)
        page.update()
        document.title = "Dask: tallyboost"
        document.add_root(page.root)
        document.add_periodic_callback(page.update, REFRESH_INTERVAL_MS)

    return _compat.add_bokeh_page(scheduler, route, populate_document)


class DashboardPage:
    """One browser session's view of the jobs in `source`."""

    def __init__(self, source: JobSource) -> None:
        self._source = source
        self._rendered_job: JobStatus | None = None
        self._style = models.InlineStyleSheet(css=DASHBOARD_CSS)
        self._menu = models.Select(value=CURRENT_JOB_OPTION, width=330, name="job", align="center")
        self._menu.on_change("value", lambda attr, old, new: self.update())
        self._title, self._metrics, self._workers = (
            self._create_panel(**STRETCH_WIDTH) for _ in range(3)
        )
        self._features = self._create_panel(width=320, margin=(5, 5, 5, 20))
        self._charts: dict[ChartKey, MetricChart] = {}
        self._chart_grid = column(**STRETCH_WIDTH)
        header = row(self._title, self._menu, **STRETCH_WIDTH)
        center = row(self._chart_grid, self._features, **STRETCH_WIDTH)
        self._details = column(self._metrics, center, self._workers, **STRETCH_WIDTH)
        self.root = column(header, self._details, **STRETCH_WIDTH)

    def update(self) -> None:
        """Refresh the job menu, and render the selected job if its status has changed."""
        jobs, menu = self._source.list_jobs(), self._menu
        menu.options = [(CURRENT_JOB_OPTION, "Follow the current job"), *map(_format_option, jobs)]
        menu.visible = self._details.visible = bool(jobs)
        job = next((job for job in jobs if job["id"] == menu.value), _find_current_job(jobs))
        if job is None:
            self._title.text = render_template("no_job")
        elif job is not self._rendered_job:
            self._render_job(job)
        self._rendered_job = job

    def _create_panel(self, **properties: Any) -> models.Div:
        return models.Div(disable_math=True, stylesheets=[self._style], **properties)

    def _render_job(self, job: JobStatus) -> None:
        phase = job["phase"]
        self._title.text = render_template("title", job=job, badge=PHASE_LABELS.get(phase, phase))
        self._metrics.text = render_template("metrics", job=job, has_ended=phase in TERMINAL_PHASES)
        self._features.text = render_template("features", features=job["top_features"])
        self._workers.text = _render_worker_table(job["workers"])
        curves_by_metric: dict[str, list[Curve]] = {}
        for curve in job["curves"]:
            curves_by_metric.setdefault(curve["metric"], []).append(curve)
        keys = [(job["id"], metric, len(curves)) for metric, curves in curves_by_metric.items()]
        if keys != list(self._charts) or not self._chart_grid.children:
            self._create_charts(keys)
        for chart, curves in zip(self._charts.values(), curves_by_metric.values(), strict=True):
            chart.update(curves, job)

    def _create_charts(self, keys: list[ChartKey]) -> None:
        self._charts = {k: MetricChart(self._create_panel(**STRETCH_WIDTH), k[-1]) for k in keys}
        roots = [chart.root for chart in self._charts.values()]
        self._chart_grid.children = [
            row(*roots[start : start + CHARTS_PER_ROW], **STRETCH_WIDTH)
            for start in range(0, len(roots), CHARTS_PER_ROW)
        ] or [self._create_panel(text=render_template("no_curves"), **STRETCH_WIDTH)]


class MetricChart:
    """A plot of one metric's `curve_count` curves, below the panel `legend`."""

    def __init__(self, legend: models.Div, curve_count: int) -> None:
        self._legend, self._recovery_count = legend, 0
        self._plot = plot = figure(
            height=260,
            sizing_mode="stretch_width",
            tools="box_zoom,reset",
            toolbar_location="above",
            toolbar_inner=True,
            x_range=models.DataRange1d(range_padding=0.02),
            x_axis_label="round",
            border_fill_color=None,
            outline_line_color="#e1e4e8",
            margin=(0, 5),
        )
        plot.toolbar.logo, plot.toolbar.autohide = None, True
        plot.grid.grid_line_color = "#eef0f3"
        for axis in plot.axis:
            axis.update(axis_line_color=None, minor_tick_line_color=None)
            axis.update(major_tick_line_color="#c9ced6", axis_label_text_font_style="normal")
        plot.xaxis.ticker.min_interval = 1
        sources = [_create_source("curve") for _ in range(curve_count)]
        self._lines = [plot.line(source=source, line_width=2) for source in sources]
        self._training_points = _create_source("training")  # marks the rounds that were scored
        plot.scatter(source=self._training_points, size=4, color=TRAINING_COLOR)
        self._best = _create_source("best")
        plot.scatter(source=self._best, size=10, color="#1f2733", fill_color="white", line_width=2)
        tooltips = [("round", "@x"), ("value", "@y{0.00000}")]
        plot.add_tools(models.HoverTool(tooltips=tooltips, renderers=self._lines, visible=False))
        self.root = column(legend, plot, sizing_mode="stretch_width")

    def update(self, curves: list[Curve], job: JobStatus) -> None:
        """Draw `curves`, and mark the best round and the recoveries of `job`."""
        palette = iter(VALIDATION_COLORS * len(curves))
        colors = [TRAINING_COLOR if curve["training"] else next(palette) for curve in curves]
        for line, curve, color in zip(self._lines, curves, colors, strict=True):
            values = [math.nan if value is None else value for value in curve["values"]]
            line.data_source.data = {"x": curve["rounds"], "y": values}
            line.glyph.line_color = color
            if curve["training"]:
                line.glyph.line_dash = [2, 3]
                self._training_points.data = {"x": curve["rounds"], "y": values}
        best = job["best"]
        if has_best := best and best["metric"] == curves[0]["metric"] and best["value"] is not None:
            self._best.data = {"x": [best["round"]], "y": [best["value"]]}
        if new_count := job["recoveries"] - self._recovery_count:
            for recovery in job["recent_recoveries"][-new_count:]:
                self._plot.add_layout(models.Span(location=recovery["round"], **RECOVERY_STYLE))
            self._recovery_count = job["recoveries"]
        entries = list(zip(curves, colors, strict=True))
        self._legend.text = render_template("legend", curves=entries, has_best=has_best)


def _create_source(name: str) -> models.ColumnDataSource:
    return models.ColumnDataSource({"x": [], "y": []}, name=name)


def _find_current_job(jobs: list[JobStatus]) -> JobStatus | None:
    """Jobs run one at a time, so a newer job without workers may be queued behind this one."""
    running = [job for job in jobs if job["phase"] not in TERMINAL_PHASES]
    return next((job for job in running if job["workers"]), next(iter(running or jobs), None))


def _format_option(job: JobStatus) -> tuple[str, str]:
    start_time = time.strftime("%H:%M:%S UTC", time.gmtime(job["started"]))
    state = job["phase"] if job["phase"] in TERMINAL_PHASES else "running"
    return job["id"], f"{start_time}, {job['label']}, {state}"


def _render_worker_table(workers: list[WorkerStatus]) -> str:
    """Render `workers`, or the MAX_LISTED_WORKERS of them with the highest utilization."""
    # The fraction of training time spent computing, which is comparable even for a worker that
    # joined late. A straggler has the highest, since the other workers wait for it.
    utilization = {}
    for worker in workers:
        compute, exchange = (worker["seconds"].get(phase, 0) for phase in ("train", "exchange"))
        if not worker["lost"] and compute + exchange > 1:
            utilization[worker["address"]] = compute / (compute + exchange)
    threshold = STRAGGLER_RATIO * statistics.median_low(utilization.values() or [0])
    stragglers = {address for address, fraction in utilization.items() if fraction > threshold}
    max_seconds = max((sum(worker["seconds"].values()) for worker in workers), default=0) or 1
    if (total := len(workers)) > MAX_LISTED_WORKERS:
        workers = sorted(workers, key=lambda worker: -utilization.get(worker["address"], 0))
        del workers[MAX_LISTED_WORKERS:]
    return render_template(
        "workers", workers=workers, total=total, stragglers=stragglers, max_seconds=max_seconds
    )
