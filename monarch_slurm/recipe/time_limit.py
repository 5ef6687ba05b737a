"""Parses the forms in which Slurm writes a time limit."""

import re

from monarch_slurm.errors import InputError

_UNITS_WITHOUT_DAYS = {1: (60,), 2: (60, 1), 3: (3600, 60, 1)}


def parse_time_limit(text: str) -> int | None:
    """Returns the time limit in seconds, or None if there is no limit."""
    if text.lower() in ("unlimited", "infinite", "-1"):
        return None
    match = re.fullmatch(r"(?:([0-9]{1,9})-)?([0-9]{1,9}(?::[0-9]{1,9}){0,2})", text)
    if not match:
        raise InputError(
            f"slurm.time is {text!r}, which Slurm cannot read. Write minutes (90), "
            "minutes:seconds, hours:minutes:seconds (12:00:00), days-hours (2-12) or "
            "days-hours:minutes[:seconds]."
        )
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] else _UNITS_WITHOUT_DAYS[len(parts)]
    seconds = sum(part * unit for part, unit in zip(parts, units, strict=False))
    return seconds + 86400 * int(match[1] or 0) or None
