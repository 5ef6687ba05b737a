"""How a module declares its commands. A command's docstring is its help."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import TypeAlias

Command: TypeAlias = Callable[[Namespace], int | None]


class Commands:
    def __init__(self, parser: ArgumentParser, metavar: str) -> None:
        self._choices = parser.add_subparsers(required=True, metavar=metavar)

    def add(self, name: str, command: Command) -> ArgumentParser:
        added = self._choices.add_parser(name, help=command.__doc__, description=command.__doc__)
        added.set_defaults(command=command)
        return added

    def group(self, name: str, summary: str) -> "Commands":
        return Commands(self._choices.add_parser(name, help=summary), "ACTION")

    def on_recipe(self, name: str, command: Command) -> ArgumentParser:
        added = self.add(name, command)
        added.add_argument("recipe", metavar="RECIPE", help="a YAML file")
        add_overrides(added)
        return added

    def on_run(self, name: str, command: Command) -> ArgumentParser:
        added = self.add(name, command)
        added.add_argument("dir", metavar="DIR", help="a run directory")
        return added


def add_overrides(parser: ArgumentParser) -> None:
    parser.add_argument(
        "overrides", nargs="*", default=[], metavar="key=value", help="such as train.steps=500"
    )


def add_json_flag(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="as one JSON object")
