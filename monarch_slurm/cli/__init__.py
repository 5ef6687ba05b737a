"""The `monarch-slurm` command: its parser, and how errors become messages and exit statuses.

Each command imports what it needs when it runs, so that `--help` and `status` start quickly.
"""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any

from monarch_slurm.cli import checkpoint, control, inspect, launch, prepare
from monarch_slurm.cli.parser import Commands, answer_tab, completion
from monarch_slurm.errors import InputError, MonarchSlurmError


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # Names and logs may hold any character.
    parser = build_parser()
    if "_ARGCOMPLETE" in os.environ:
        answer_tab(parser)
    # Overrides may stand on either side of a flag, which argparse cannot express.
    arguments, rest = parser.parse_known_args(argv)
    if rest:
        if "overrides" not in arguments or any(word.startswith("-") for word in rest):
            parser.error(f"unrecognized arguments: {' '.join(rest)}")
        arguments.overrides += rest
    try:
        status: int = arguments.command(arguments) or 0
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (MonarchSlurmError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        problem = f"This command needs torch, which {sys.executable} lacks."
        fix = "Run it with a Python that has torch, such as the one in your container."
        print(f"error: {problem} {fix}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return status


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print(version("monarch-slurm"))
        parser.exit()


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of all commands."""
    parser = argparse.ArgumentParser(
        prog="monarch-slurm",
        description="Fault-tolerant PyTorch training on Slurm.",
        epilog="To begin: monarch-slurm init && monarch-slurm run recipes/tiny.yaml",
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version")
    commands = Commands(parser, "COMMAND")
    for module in (launch, prepare, inspect, control, checkpoint):
        module.register(commands)
    commands.add("completion", completion).add_argument("shell", choices=("bash", "zsh"))
    return parser
