"""The helpers with which modules declare their commands to argparse, and shell completion.

argcomplete answers each Tab from the parser itself, so completion is never out of date.
"""

from argparse import Action, ArgumentParser, Namespace
from collections.abc import Callable
from typing import TypeAlias

Command: TypeAlias = Callable[[Namespace], int | None]

# argcomplete registers itself with zsh's completion system, which a plain ~/.zshrc does not load.
_LOAD_ZSH_COMPLETION = "(( $+functions[compdef] )) || { autoload -Uz compinit && compinit }"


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
    example = "such as train.steps=500"
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help=example)


def add_json_flag(parser: ArgumentParser) -> None:
    """Accept `--json`."""
    parser.add_argument("--json", action="store_true", help="as one JSON object")


def completion(arguments: Namespace) -> None:
    """Print the script that completes commands, flags and recipe keys in a shell."""
    from argcomplete.shell_integration import shellcode

    if arguments.shell == "zsh":
        print(_LOAD_ZSH_COMPLETION)
    print(shellcode(["monarch-slurm"], shell=arguments.shell))


def answer_tab(parser: ArgumentParser) -> None:
    """Give the shell the completions that it has asked for through the environment, and exit."""
    from argcomplete.completers import BaseCompleter, FilesCompleter
    from argcomplete.finders import CompletionFinder

    class Completer(BaseCompleter):
        def __call__(self, *, prefix: str, action: Action, **_: object) -> list[str]:
            is_override = action.dest == "overrides"
            return _complete_override(prefix) if is_override else FilesCompleter()(prefix)

    class Finder(CompletionFinder):
        def collect_completions(
            self, parsers: list[ArgumentParser], arguments: Namespace, prefix: str
        ) -> list[str]:
            found = super().collect_completions(parsers, arguments, prefix)
            # argparse expects no more overrides after a flag, but `main` accepts them.
            if not found and parsers[-1].get_default("overrides") is not None:
                return [word for word in _complete_override(prefix) if word.startswith(prefix)]
            return found

    Finder()(parser, always_complete_options=False, default_completer=Completer())


def _complete_override(prefix: str) -> list[str]:
    """Offer the recipe's sections, then their keys, and then a key's values."""
    from argcomplete.completers import FilesCompleter

    from monarch_slurm.recipe.keys import KEYS
    from monarch_slurm.rocm.presets import PRESETS

    name, equals, value = prefix.partition("=")
    if equals and name == "cluster.presets":
        earlier = prefix.removesuffix(value.rpartition(",")[2])
        return [earlier + preset for preset in PRESETS]
    if equals:
        key = KEYS.get(name)
        choices = key and (("true", "false") if key.kind is bool else key.choices)
        return [f"{name}={choice}" for choice in choices or FilesCompleter()(value)]
    matches = [name for name in KEYS if name.startswith(prefix)]
    sections = {name.partition(".")[0] for name in matches}
    if len(sections) > 1:
        return sorted(f"{section}." for section in sections)
    # A mapping takes entries after a dot. Offering both forms keeps the shell from adding a space.
    mappings = [f"{name}." for name in matches if KEYS[name].kind is dict]
    return [f"{name}=" for name in matches] + mappings
