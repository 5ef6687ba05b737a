"""Renders report.html, a single page that needs no network and runs no script.

In its charts, which templates/charts.svg.jinja draws, horizontal positions are percentages and
vertical ones are pixels. A chart thus fits any width while its text keeps its size. Labels stand
outside to the left, where the page leaves a margin.
"""

import math
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from monarch_slurm.report.analysis import RunAnalysis, advise
from monarch_slurm.report.format import describe_steps_lost, format_duration, format_time
from monarch_slurm.report.status_view import status_rows
from monarch_slurm.run.status import Status
from monarch_slurm.rundir import RunDir
from monarch_slurm.rundir.logs import printable
from monarch_slurm.rundir.tfevents import ScalarSeries, read_series

_LANE_HEIGHT = 20
_MAX_LANES = 16
_MAX_SPANS = 500


@dataclass(frozen=True)
class Scale:
    """An axis from `low` to `high`."""

    low: float
    high: float

    def share(self, value: float) -> float:
        """Return how far along the axis a value lies, from 0 to 1."""
        span = self.high - self.low
        return min(max((value - self.low) / span, 0), 1) if span > 0 else 0.5

    def percent(self, value: float) -> str:
        return f"{100 * self.share(value):.2f}%"

    def ticks(self, least_gap: float = 0) -> list[float]:
        """Return up to six round values to label."""
        if (rough := max((self.high - self.low) / 5.2, least_gap)) <= 0:
            return [self.low]
        power = 10 ** math.floor(math.log10(rough))
        gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        return [n * gap for n in range(math.ceil(self.low / gap), math.floor(self.high / gap) + 1)]


def compact(value: float) -> str:
    """Format a tick's label, such as 2.5M."""
    for suffix, size in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if size <= abs(value) < 1e12:
            return f"{value / size:.6g}{suffix}"
    return f"{value:.6g}"


@dataclass(frozen=True)
class Bucket:
    """Neighbouring points of a curve, drawn as one. Their extremes are kept to show spikes."""

    x: float
    mean: float
    low: float
    high: float


def downsample(xs: Sequence[float], values: Sequence[float], max_points: int) -> list[Bucket]:
    """Group a curve's points into at most `max_points` buckets of equal size."""
    size = max(math.ceil(len(values) / max_points), 1)
    buckets = []
    for start in range(0, len(values), size):
        part = values[start : start + size]
        middle = (xs[start] + xs[start + len(part) - 1]) / 2
        buckets.append(Bucket(middle, sum(part) / len(part), min(part), max(part)))
    return buckets


@dataclass(frozen=True)
class Curve:
    """One line of a plot. Its CSS class gives it its colour."""

    label: str
    css_class: str
    buckets: list[Bucket]

    @property
    def has_range(self) -> bool:
        return any(bucket.low < bucket.high for bucket in self.buckets)


class Plot:
    """Curves on common axes. The vertical axis spans their values, with a small margin."""

    def __init__(self, lines: Sequence[Curve], x: Scale, height: int) -> None:
        self.lines, self.x, self.height = lines, x, height
        self.is_downsampled = any(line.has_range for line in lines)
        low = min(bucket.low for line in lines for bucket in line.buckets)
        high = max(bucket.high for line in lines for bucket in line.buckets)
        margin = (high - low) * 0.05 or abs(high) * 0.1 or 1
        self.y = Scale(max(low - margin, 0) if low >= 0 else low - margin, high + margin)

    def top(self, value: float) -> str:
        """Return how many pixels below the plot's top edge a value lies."""
        return f"{self.height * (1 - self.y.share(value)):.1f}"

    def means(self, line: Curve) -> str:
        """Return the SVG points of the line through a curve's means."""
        return self._points((bucket.x, bucket.mean) for bucket in line.buckets)

    def outline(self, line: Curve) -> str:
        """Return the SVG points of the polygon between a curve's highest and lowest values."""
        upper = [(bucket.x, bucket.high) for bucket in line.buckets]
        return self._points(upper + [(bucket.x, bucket.low) for bucket in line.buckets[::-1]])

    def _points(self, points: Iterable[tuple[float, float]]) -> str:
        return " ".join(f"{1000 * self.x.share(x):.1f},{self.top(y)}" for x, y in points)


class Lanes:
    """The timeline's rows, one for each host.

    If there are many hosts, only those with the most faults get a row. The others share the row
    whose key is None, which also shows the faults that have no host.
    """

    def __init__(self, analysis: RunAnalysis) -> None:
        self.x = Scale(analysis.began, analysis.ended)
        faults = Counter(fault.host for fault in analysis.faults if fault.host)
        hosts = {*faults, *(host for span in analysis.spans for host in span.generation.hosts)}
        named = sorted(hosts)
        if len(hosts) > _MAX_LANES:
            named = [host for host, _ in faults.most_common(_MAX_LANES)]
        self.labels: dict[str | None, str] = {host: host for host in named}
        if others := len(hosts) - len(named):
            self.labels[None] = f"{others:,} {'others' if named else 'nodes'}"
        elif not all(fault.host for fault in analysis.faults):
            self.labels[None] = "whole job"
        self._rows = {host: row for row, host in enumerate(self.labels)}
        self.height = _LANE_HEIGHT * len(self.labels) + 4
        # Only the longest generations are drawn. The others would be too thin to see.
        numbered = sorted(enumerate(analysis.spans), key=lambda s: s[1].generation.time - s[1].end)
        self.spans = numbered[:_MAX_SPANS]

    def middle(self, host: str | None) -> int:
        """Return the vertical centre of a host's row, in pixels."""
        return _LANE_HEIGHT * self._rows[host if host in self._rows else None] + _LANE_HEIGHT // 2

    def middles(self, hosts: Iterable[str]) -> list[int]:
        return sorted({self.middle(host) for host in hosts})

    def elapsed(self) -> tuple[Scale, str]:
        """Return the axis of time since the first launch, and a unit that suits its length."""
        seconds = self.x.high - self.x.low
        units = (("d", 86400), ("h", 3600), ("min", 60))
        unit, size = next((unit for unit in units if seconds >= 3 * unit[1]), ("s", 1))
        return Scale(0, seconds / size), unit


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
    asdict=asdict,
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
