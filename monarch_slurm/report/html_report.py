"""Renders report.html, a single page that needs no network and runs no script."""

import time

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from monarch_slurm.report.analysis import RunAnalysis, advise
from monarch_slurm.report.charts import Curve, Lanes, Plot, Scale, compact, downsample
from monarch_slurm.report.format import describe_steps_lost, format_duration, format_time
from monarch_slurm.report.status_view import status_rows
from monarch_slurm.run.status import Status
from monarch_slurm.rundir import RunDir
from monarch_slurm.rundir.logs import printable
from monarch_slurm.rundir.tfevents import ScalarSeries, read_series

_MAX_POINTS = 500
_CHART_HEIGHT = 200
_LOSSES = {"train/loss": "training", "validation/loss": "validation"}
_RATES = {
    "performance/tokens_per_second": "tokens a second",
    "performance/samples_per_second": "samples a second",
    "performance/step_time": "seconds a step",
}
_HEADINGS = {
    "training": "Training",
    "saving": "Saving and other waits",
    "redone": "Work redone",
    "user_code": "Your own code",
    "startup": "Starting",
    "detection": "Noticing faults",
    "recovery": "Recovering",
    "idle": "Spare or lost nodes",
}

# Names, errors and hosts are the user's text. Each value is escaped, and loses control characters.
TEMPLATES = Environment(
    loader=PackageLoader("monarch_slurm.report"),
    autoescape=True,
    finalize=lambda value: value if isinstance(value, Markup) else printable(str(value)),
    undefined=StrictUndefined,
    trim_blocks=True,
)
TEMPLATES.filters.update(
    compact=compact,
    duration=format_duration,
    format_as=format,
    steps_lost=describe_steps_lost,
    time=format_time,
)


def render(rundir: RunDir, status: Status) -> str:
    """Return the HTML of a run's report."""
    analysis = RunAnalysis.of(rundir, status)
    series = read_series(rundir.tensorboard, [*_LOSSES, *_RATES])
    if (step := analysis.run_state.rewound_to) is not None:
        for each in series.values():
            each.drop_from(step + 1)
    rate = next((tag for tag in _RATES if series[tag].steps), None)
    rows = status_rows(status)
    figures = {
        "state": rows["state"],
        "step": status.steps and f"{status.step:,} of {status.steps:,}",
        **{name: rows.get(name) for name in ("loss", "validation loss", "goodput")},
        "training left": status.seconds_left and format_duration(status.seconds_left),
        "recoveries": str(len(status.recoveries)),
        "job": status.job_id,
    }
    return TEMPLATES.get_template("report.html.jinja").render(
        rundir=rundir,
        written=time.strftime("%Y-%m-%d %H:%M %Z"),
        analysis=analysis,
        figures=figures,
        waiting=rows.get("waiting"),
        advice=advise(analysis),
        loss=_plot({label: series[tag] for tag, label in _LOSSES.items()}),
        throughput=rate and _plot({_RATES[rate]: series[rate]}),
        lanes=Lanes(analysis),
        headings=_HEADINGS,
    )


def _plot(by_label: dict[str, ScalarSeries]) -> Plot | None:
    """Lay out one or two series by step. Returns None if they have no points."""
    lines = [
        Curve(label, css_class, downsample(series.steps, series.values, _MAX_POINTS))
        for (label, series), css_class in zip(by_label.items(), ("first", "second"), strict=False)
        if series.steps
    ]
    steps = [series.steps[end] for series in by_label.values() if series.steps for end in (0, -1)]
    return Plot(lines, Scale(min(steps), max(steps)), _CHART_HEIGHT) if lines else None
