"""Curves and the timeline as SVG.

Places across are percentages and places down are pixels, so that a drawing fits any width while
its text keeps its size. Labels stand outside to the left, where the page leaves a margin.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape

from monarch_slurm.report.logs import printable
from monarch_slurm.report.page.series import Stretch
from monarch_slurm.report.page.survey import Fault, Survey
from monarch_slurm.report.wording import duration, moment

STYLE = """
:root { --paper: #fff; --ink: #1c2128; --faint: #59636e; --rule: #d8dee4; --first: #1f6fd0;
  --second: #b35c00; --work: #2b8a5b; --work-too: #62b88a; --fault: #cf222e; }
@media (prefers-color-scheme: dark) { :root { --paper: #0d1117; --ink: #e6edf3; --faint: #9da7b3;
  --rule: #30363d; --first: #62a8ff; --second: #f0a04b; --work: #3fa672; --work-too: #26714c;
  --fault: #ff6b6b; } }
svg text { font: 12px system-ui, sans-serif; fill: var(--faint); }
.rule { stroke: var(--rule); }
.first { color: var(--first); } .second { color: var(--second); }
.line { fill: none; stroke: currentColor; stroke-width: 1.6; vector-effect: non-scaling-stroke; }
.range { fill: currentColor; fill-opacity: .22; stroke: currentColor; stroke-opacity: .4;
  vector-effect: non-scaling-stroke; }
.point { fill: currentColor; }
.work0 { fill: var(--work); } .work1 { fill: var(--work-too); }
.fault { fill: var(--fault); stroke: var(--paper); stroke-width: .7; }
"""
AXIS_HEIGHT = 22
LANE_HEIGHT = 20
_MOST_LANES = 16
_MOST_SPELLS = 500
_MOST_FAULTS = 2000
_FEW_POINTS = 30
_LABEL_LETTERS = 13


def text(value: object) -> str:
    """Whatever it holds, it stays text in a page."""
    return escape(printable(str(value)))


@dataclass(frozen=True)
class Scale:
    low: float
    high: float

    def share(self, value: float) -> float:
        span = self.high - self.low
        return min(max((value - self.low) / span, 0), 1) if span > 0 else 0.5

    def percent(self, value: float) -> str:
        return f"{100 * self.share(value):.2f}%"

    def ticks(self, least_gap: float = 0) -> list[float]:
        """Up to six round values."""
        if (rough := max((self.high - self.low) / 5.2, least_gap)) <= 0:
            return [self.low]
        power = 10 ** math.floor(math.log10(rough))
        gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        return [n * gap for n in range(math.ceil(self.low / gap), math.floor(self.high / gap) + 1)]


def compact(value: float) -> str:
    for suffix, size in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if size <= abs(value) < 1e12:
            return f"{value / size:.6g}{suffix}"
    return f"{value:.6g}"


def curves(lines: Sequence[tuple[str, list[Stretch]]], across: Scale, height: int) -> Iterator[str]:
    """Each line has its class. The shade around one spans the values that a point stands for."""
    points = [point for _, stretches in lines for point in stretches]
    least, most = min(p.least for p in points), max(p.most for p in points)
    margin = (most - least) * 0.05 or abs(most) * 0.1 or 1
    up = Scale(max(least - margin, 0) if least >= 0 else least - margin, most + margin)

    def y(value: float) -> str:
        return f"{height * (1 - up.share(value)):.1f}"

    def path(places: Sequence[tuple[float, float]]) -> str:
        return " ".join(f"{1000 * across.share(at):.1f},{y(value)}" for at, value in places)

    for tick in up.ticks():
        yield f'<line class="rule" x2="100%" y1="{y(tick)}" y2="{y(tick)}"/>'
        yield f'<text x="-8" y="{y(tick)}" dy="4" text-anchor="end">{compact(tick)}</text>'
    for kind, stretches in lines:
        yield f'<g class="{kind}"><svg height="{height}" viewBox="0 0 1000 {height}" '
        yield 'preserveAspectRatio="none">'
        if any(point.least < point.most for point in stretches):
            outline = [(p.at, p.most) for p in stretches] + [
                (p.at, p.least) for p in stretches[::-1]
            ]
            yield f'<polygon class="range" points="{path(outline)}"/>'
        yield f'<polyline class="line" points="{path([(p.at, p.mean) for p in stretches])}"/></svg>'
        for point in stretches if len(stretches) <= _FEW_POINTS else ():
            place = f'cx="{across.percent(point.at)}" cy="{y(point.mean)}"'
            yield f'<circle class="point" r="3" {place}/>'
        yield "</g>"


def axis(across: Scale, top: int, unit: str = "", least_gap: float = 0) -> Iterator[str]:
    yield f'<line class="rule" x2="100%" y1="{top}" y2="{top}"/>'
    for tick in across.ticks(least_gap):
        x, label = across.percent(tick), f"{compact(tick)} {unit}".strip()
        yield f'<line class="rule" x1="{x}" x2="{x}" y1="{top}" y2="{top + 5}"/>'
        yield f'<text x="{x}" y="{top + 18}" text-anchor="middle">{label}</text>'


def timeline(survey: Survey) -> tuple[str, int]:
    """And its height. With many nodes, those with the most faults get a lane, and the rest one."""
    across = Scale(survey.began, survey.ended)
    faults = Counter(fault.host for fault in survey.faults if fault.host)
    hosts = sorted({*faults, *(host for spell in survey.spells for host in spell.generation.hosts)})
    named = hosts if len(hosts) <= _MOST_LANES else [h for h, _ in faults.most_common(_MOST_LANES)]
    labels: dict[str | None, str] = {host: host for host in named}
    if others := len(hosts) - len(named):
        labels[None] = f"{others:,} {'others' if named else 'nodes'}"
    elif not all(fault.host for fault in survey.faults):
        labels[None] = "whole job"
    tops = {lane: LANE_HEIGHT * index for index, lane in enumerate(labels)}
    parts = []
    for lane, label in labels.items():
        short = label.partition(".")[0]
        short = short if len(short) <= _LABEL_LETTERS else f"…{short[1 - _LABEL_LETTERS :]}"
        middle = tops[lane] + LANE_HEIGHT // 2
        parts.append(
            f'<text x="-8" y="{middle + 4}" text-anchor="end"><title>{text(label)}</title>'
            f'{text(short)}</text><line class="rule" x2="100%" y1="{middle}" y2="{middle}"/>'
        )
    spells = sorted(enumerate(survey.spells), key=lambda s: s[1].generation.time - s[1].end)
    for index, spell in spells[:_MOST_SPELLS]:  # the longest; the others would be too thin to see
        start = spell.generation
        width = 100 * (across.share(spell.end) - across.share(start.time))
        parts.append(
            f'<g class="work{index % 2}"><title>Generation {start.generation} from step '
            f"{start.step}, {moment(start.time)}, for {duration(spell.end - start.time)}</title>"
        )
        lanes = {tops[host if host in tops else None] for host in start.hosts}
        bar = f'x="{across.percent(start.time)}" width="{width:.2f}%" height="10"'
        parts += [*(f'<rect {bar} y="{top + 5}"/>' for top in sorted(lanes)), "</g>"]
    for fault in survey.faults[-_MOST_FAULTS:]:
        middle = tops[fault.host if fault.host in tops else None] + LANE_HEIGHT // 2
        parts.append(
            f'<circle class="fault" r="5" cx="{across.percent(fault.time)}" cy="{middle}">'
            f"<title>{text(_caption(fault))}</title></circle>"
        )
    span, top = survey.ended - survey.began, LANE_HEIGHT * len(labels) + 4
    units = (("d", 86400), ("h", 3600), ("min", 60))
    unit, size = next((unit for unit in units if span >= 3 * unit[1]), ("s", 1))
    parts += axis(Scale(0, span / size), top, unit, least_gap=span / size / 4.2)
    return "".join(parts), top + AXIS_HEIGHT


def _caption(fault: Fault) -> str:
    where = f" on {fault.host}" if fault.host else ""
    first_line = fault.detail.partition("\n")[0][:200]
    return f"{moment(fault.time)}, {fault.cause.replace('_', ' ')}{where}: {first_line}"
