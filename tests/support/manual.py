"""Reads the README and the pages under docs/."""

import re
import textwrap

from tests.support.runs import REPOSITORY

PAGES = [REPOSITORY / "README.md", REPOSITORY / "CHANGELOG.md"]
PAGES += sorted(REPOSITORY.glob("docs/*.md"))
_FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.M | re.S)


def blocks(page, *languages):
    found = _FENCED.findall(page.read_text())
    return [textwrap.dedent(text) for language, text in found if language in languages]


def prose(page):
    return _FENCED.sub("", page.read_text())


def inline_code(page):
    return [" ".join(code.split()) for code in re.findall(r"`([^`]+)`", prose(page))]
