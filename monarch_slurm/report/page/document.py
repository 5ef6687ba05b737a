"""report.html: one page that needs no network and runs no script."""

import time
from collections.abc import Iterable, Sequence

from monarch_slurm.report.page import drawing
from monarch_slurm.report.page.advice import advise
from monarch_slurm.report.page.drawing import Scale, text
from monarch_slurm.report.page.series import Series, read_series, thin
from monarch_slurm.report.page.survey import Survey
from monarch_slurm.report.table import status_rows
from monarch_slurm.report.wording import describe_steps_lost, duration
from monarch_slurm.rundir import RunDir

_POINTS = 500
_CHART_HEIGHT = 200
_RECOVERIES_LISTED = 500
_RECOVERIES_UNFOLDED = 12
_ITEMS_UNFOLDED = 6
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
_STYLE = """
:root { color-scheme: light dark; }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--paper);
  max-width: 60rem; margin: 0 auto; padding: 1rem 1rem 3rem; overflow-wrap: anywhere; }
h1 { margin: .5rem 0 0; line-height: 1.2; } h2 { font-size: 1.15rem; margin: 2.2rem 0 .3rem; }
h3 { font-size: 1rem; margin: 0; } p, ul { margin: .3rem 0; } .note, dt, th { color: var(--faint); }
dl { display: flex; flex-wrap: wrap; gap: .6rem 2.2rem; margin: 1.2rem 0; }
dt { font-size: .85rem; } dd { margin: 0; font-size: 1.25rem; font-weight: 600; }
pre, article { border-left: 3px solid var(--first); padding: .2rem .9rem; margin: .9rem 0; }
pre { border-color: var(--fault); white-space: pre-wrap; font-size: .85rem; }
figure { margin: .8rem 1.2rem 0 3.4rem; } figure.lanes { margin-left: 6.2rem; }
figure > svg { display: block; width: 100%; overflow: visible; }
.wide { overflow-x: auto; } table { border-collapse: collapse; width: 100%; overflow-wrap: normal; }
th, td { text-align: left; padding: .25rem .6rem .25rem 0; border-bottom: 1px solid var(--rule); }
th { font-weight: 400; font-size: .85rem; } .number { text-align: right; white-space: nowrap; }
td:has(.bar) { width: 25%; } .bar { height: .7rem; background: var(--second); }
.bar.training, .bar.user_code { background: var(--work); }
summary { cursor: pointer; margin: .4rem 0; }
"""


def render(rundir: RunDir) -> str:
    survey = Survey.of(rundir)
    series = read_series(rundir.tensorboard, [*_LOSSES, *_RATES])
    if (step := survey.history.rewound_to) is not None:
        for each in series.values():
            each.drop_from(step + 1)
    rate = next((tag for tag in _RATES if series[tag].steps), None)
    name = text(survey.status.name)
    written = time.strftime("%Y-%m-%d %H:%M %Z")
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{name}: run report</title><style>{drawing.STYLE}{_STYLE}</style></head>
<body><h1>{name}</h1><p class="note">{text(rundir)}, as of {text(written)}</p>
{_summary(survey)}
<h2>What to change</h2>{_advice(survey)}
<h2>Loss</h2>{_chart({label: series[tag] for tag, label in _LOSSES.items()})}
<h2>Throughput</h2>{_chart({_RATES[rate]: series[rate]} if rate else {})}
<h2>Generations and faults, by node</h2>{_timeline(survey)}{_recoveries(survey)}
<h2>Where the {survey.unit}-hours went</h2>{_hours(survey)}
</body></html>
"""


def _note(words: str) -> str:
    return f'<p class="note">{text(words)}</p>'


def _summary(survey: Survey) -> str:
    status, rows = survey.status, status_rows(survey.status)
    figures = {
        "state": rows["state"],
        "step": status.steps and f"{status.step:,} of {status.steps:,}",
        **{name: rows.get(name) for name in ("loss", "validation loss", "goodput")},
        "training left": status.seconds_left and duration(status.seconds_left),
        "recoveries": str(len(status.recoveries)),
        "job": status.job_id,
    }
    items = [f"<div><dt>{k}</dt><dd>{text(v)}</dd></div>" for k, v in figures.items() if v]
    waiting = _note(f"{rows['waiting']}.") if status.waiting else ""
    error = f"<pre>{text(status.error)}</pre>" if status.error else ""
    if error and not status.finished:
        error = _note("The last failure:") + error
    return f"<dl>{''.join(items)}</dl>{waiting}{error}"


def _advice(survey: Survey) -> str:
    pieces = []
    for advice in advise(survey):
        pieces.append(
            f"<article><h3>{text(advice.title)}</h3><p>{text(advice.reason)}</p>"
            + _list(advice.items)
            + (f"<p><code>{text(advice.override)}</code></p>" if advice.override else "")
            + "</article>"
        )
    return "".join(pieces) or _note("Nothing in this run's figures calls for a change.")


def _list(items: list[str]) -> str:
    marked = [f"<li>{text(item)}</li>" for item in items]
    first, rest = "".join(marked[:_ITEMS_UNFOLDED]), marked[_ITEMS_UNFOLDED:]
    folded = f"<details><summary>{len(rest)} more</summary><ul>{''.join(rest)}</ul></details>"
    return f"<ul>{first}</ul>" * bool(first) + folded * bool(rest)


def _figure(label: str, parts: Iterable[str], height: int, kind: str = "chart") -> str:
    svg = f'<svg role="img" aria-label="{text(label)}" height="{height}">{"".join(parts)}</svg>'
    return f'<figure class="{kind}">{svg}</figure>'


def _chart(named: dict[str, Series]) -> str:
    kinds = dict(zip(named, ("first", "second"), strict=False))
    if not (named := {label: series for label, series in named.items() if series.steps}):
        return _note("The run has logged none.")
    lines = [(kinds[label], thin(s.steps, s.values, _POINTS)) for label, s in named.items()]
    across = Scale(
        min(s.steps[0] for s in named.values()), max(s.steps[-1] for s in named.values())
    )
    parts = [
        *drawing.curves(lines, across, _CHART_HEIGHT),
        *drawing.axis(across, _CHART_HEIGHT, least_gap=1),
    ]
    legend = " and ".join(f'<b class="{kinds[label]}">{label}</b>' for label in named)
    is_thinned = any(len(series.steps) > _POINTS for series in named.values())
    shade = " The line is the mean, and the shade the range." * is_thinned
    figure = _figure(" and ".join(named), parts, _CHART_HEIGHT + drawing.AXIS_HEIGHT)
    return f'<p class="note">By step: {legend}.{shade}</p>{figure}'


def _timeline(survey: Survey) -> str:
    if not (survey.spells or survey.faults):
        return _note("No workers have started.")
    lanes, height = drawing.timeline(survey)
    caption = (
        f"{len(survey.spells):,} generation(s) as green bars, and {len(survey.faults):,} fault(s) "
        "as red dots, since the first launch. Point at one for its details."
    )
    return _note(caption) + _figure("generations and faults by node", [lanes], height, "lanes")


def _table(head: Sequence[str], rows: Iterable[Sequence[str]], numbers: range) -> str:
    """The cells are HTML."""

    def row(cells: Sequence[str], tag: str) -> str:
        kinds = [' class="number"' * (index in numbers) for index in range(len(cells))]
        marked = (f"<{tag}{kind}>{cell}</{tag}>" for kind, cell in zip(kinds, cells, strict=True))
        return f"<tr>{''.join(marked)}</tr>"

    body = "".join(row(cells, "td") for cells in rows)
    return f'<div class="wide"><table>{row(head, "th")}{body}</table></div>'


def _recoveries(survey: Survey) -> str:
    if not (recoveries := survey.status.recoveries):
        return ""
    rows = [
        [
            text(recovery.cause.replace("_", " ")),
            text(recovery.host or ""),
            text(recovery.action),
            "" if recovery.seconds is None else duration(recovery.seconds),
            describe_steps_lost(recovery),
        ]
        for recovery in recoveries[::-1][:_RECOVERIES_LISTED]
    ]
    table = _table(["cause", "node", "answer", "took", "steps lost"], rows, range(3, 5))
    title = f"{len(rows)} of {len(recoveries)}" if len(rows) < len(recoveries) else "The"
    unfolded = " open" * (len(rows) <= _RECOVERIES_UNFOLDED)
    return (
        f"<details{unfolded}><summary>{title} recoveries, latest first</summary>{table}</details>"
    )


def _hours(survey: Survey) -> str:
    hours, queue = survey.hours(), survey.status.seconds.queue
    waited = f"It waited {duration(queue)} in the queue, which costs none." if queue >= 1 else ""
    if (total := sum(hours.values())) <= 0:
        return _note(f"The run has used none. {waited}")
    digits = 0 if total >= 1000 else 2 if total >= 1 else 4
    rows = [
        [
            _HEADINGS[name],
            f"{spent:,.{digits}f}",
            f"{spent / total:.1%}",
            f'<div class="bar {name}" style="width:{spent / total:.1%}"></div>',
        ]
        for name, spent in hours.items()
    ]
    caption = _note(f"{total:,.{digits}f} {survey.unit}-hours in all. {waited}")
    return caption + _table(["", f"{survey.unit}-hours", "share", ""], rows, range(1, 3))
