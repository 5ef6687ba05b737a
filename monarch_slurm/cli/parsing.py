"""The helpers with which a module declares its commands to argparse."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import TypeAlias

Command: TypeAlias = Callable[[Namespace], int | None]


class Commands:
    """A set of subcommands. Each is a function, whose docstring is its help text."""

    def __init__(self, parser: ArgumentParser, metavar: str) -> None:
        self._choices = parser.add_subparsers(required=True, metavar=metavar)

    def add(self, name: str, command: Command) -> ArgumentParser:
        added = self._choices.add_parser(name, help=command.__doc__, description=command.__doc__)
        added.set_defaults(command=command)
        return added

    def group(self, name: str, summary: str) -> "Commands":
        """Add a command that has subcommands of its own, such as `checkpoint`."""
        return Commands(self._choices.add_parser(name, help=summary), "ACTION")

    def on_recipe(self, name: str, command: Command) -> ArgumentParser:
        """Add a command that takes a recipe and overrides."""
        added = self.add(name, command)
        added.add_argument("recipe", metavar="RECIPE", help="a YAML file")
        add_overrides(added)
        return added

    def on_run(self, name: str, command: Command) -> ArgumentParser:
        """Add a command that takes a run directory."""
        added = self.add(name, command)
        added.add_argument("dir", metavar="DIR", help="a run directory")
        return added


def add_overrides(parser: ArgumentParser) -> None:
    """Accept any number of `key=value` words, which override the recipe."""
    parser.add_argument(
        "overrides", nargs="*", default=[], metavar="key=value", help="such as train.steps=500"
    )


def add_json_flag(parser: ArgumentParser) -> None:
    """Accept `--json`."""
    parser.add_argument("--json", action="store_true", help="as one JSON object")
