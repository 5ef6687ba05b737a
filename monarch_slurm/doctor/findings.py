"""The doctor's findings, and how they are printed as text or JSON."""

import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, Literal, TypeAlias

Level: TypeAlias = Literal["ok", "warning", "broken"]

EXCLUDE = "Leave it out with slurm.extra.exclude, and tell the site."

_LABELS = {"ok": "ok", "warning": "WARNING", "broken": "BROKEN"}
_NAMED_NODES = 8
_INDENT = " " * 21


@dataclass(frozen=True)
class Finding:
    """The result of one check, with a fix unless it passed."""

    level: Level
    check: str
    text: str
    fix: str | None = None
    nodes: tuple[str, ...] = ()
    """The nodes concerned. It is empty for a finding about the job or about all its nodes."""


def ok(check: str, text: str, *nodes: str) -> Finding:
    """Return the finding of a check that passed."""
    return Finding("ok", check, text, None, nodes)


def warning(check: str, text: str, fix: str, *nodes: str) -> Finding:
    """Return the finding of a problem that does not prevent training."""
    return Finding("warning", check, text, fix, nodes)


def broken(check: str, text: str, fix: str, *nodes: str) -> Finding:
    """Return the finding of a problem that prevents training."""
    return Finding("broken", check, text, fix, nodes)


def gib(size: float) -> str:
    """Format a number of bytes in GiB or MiB."""
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"


def merged(findings: Iterable[Finding]) -> list[Finding]:
    """Join findings that differ only in their nodes, and put the worst ones last."""
    nodes: dict[Finding, dict[str, None]] = {}
    for finding in findings:
        nodes.setdefault(replace(finding, nodes=()), {}).update(dict.fromkeys(finding.nodes))
    joined = [replace(finding, nodes=tuple(names)) for finding, names in nodes.items()]
    return sorted(joined, key=lambda finding: list(_LABELS).index(finding.level))


def is_healthy(findings: Iterable[Finding]) -> bool:
    """True if nothing is broken."""
    return all(finding.level != "broken" for finding in findings)


def bad_nodes(findings: Iterable[Finding]) -> list[str]:
    """Return the nodes on which something is broken."""
    return sorted({node for item in findings if item.level == "broken" for node in item.nodes})


def as_json(findings: Sequence[Finding]) -> dict[str, Any]:
    """Return what `doctor --json` prints."""
    return {
        "ok": is_healthy(findings),
        "bad_nodes": bad_nodes(findings),
        "findings": [asdict(finding) for finding in findings],
    }


def from_json(content: dict[str, Any]) -> list[Finding]:
    """Read the findings back from the result of `as_json`."""
    return [Finding(**item | {"nodes": tuple(item["nodes"])}) for item in content["findings"]]


def as_text(findings: Sequence[Finding], width: int = 100) -> str:
    """Return what `doctor` prints."""
    # Paths and options are never broken, so that they can be copied.
    wrap = partial(textwrap.wrap, width=width, break_long_words=False, break_on_hyphens=False)
    lines = []
    for finding in findings:
        if finding.level != "ok":
            lines.append("")
        where = f"{_listed(finding.nodes)}: " if finding.nodes and finding.level != "ok" else ""
        first, *more = f"{where}{finding.text}".split("\n")
        label = f"{_LABELS[finding.level]:<9}{finding.check:<12}"
        lines += wrap(first, initial_indent=label, subsequent_indent=_INDENT)
        lines += [_INDENT + line for line in more]
        if finding.fix:
            label = "Fix: ".rjust(len(_INDENT))
            lines += wrap(finding.fix, initial_indent=label, subsequent_indent=_INDENT)
    return "\n".join([*lines, "", _summary(findings)])


def _listed(nodes: Sequence[str]) -> str:
    more = len(nodes) - _NAMED_NODES
    return ", ".join(nodes[:_NAMED_NODES]) + (f" and {more} more" if more > 0 else "")


def _summary(findings: Sequence[Finding]) -> str:
    levels = [finding.level for finding in findings]
    warnings = f"{levels.count('warning')} warning(s)"
    if "broken" not in levels:
        return f"Nothing is broken; {warnings}."
    nodes = bad_nodes(findings)
    named = f" Bad nodes: {','.join(nodes)}" if nodes else ""
    return f"{levels.count('broken')} broken, {warnings}.{named}"
