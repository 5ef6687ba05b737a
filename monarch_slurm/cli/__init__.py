"""The `monarch-slurm` command."""

import argparse
import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any

from monarch_slurm.cli import data, inspecting, planning, replicas, starting, visiting
from monarch_slurm.errors import InputError, MonarchSlurmError


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    # Overrides may stand on either side of a flag, which argparse cannot express.
    arguments, rest = parser.parse_known_args(argv)
    if rest and ("overrides" not in arguments or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:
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
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return status


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print(version("monarch-slurm"))
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="monarch-slurm",
        description="Fault-tolerant PyTorch training on Slurm.",
        epilog="To begin: monarch-slurm init && monarch-slurm run recipes/tiny.yaml",
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(group: Any, name: str, command: Callable[[argparse.Namespace], int | None]) -> Any:
        added = group.add_parser(name, help=command.__doc__, description=command.__doc__)
        added.set_defaults(command=command)
        return added

    def on_recipe(name: str, command: Callable[[argparse.Namespace], int | None]) -> Any:
        added = add(commands, name, command)
        added.add_argument("recipe", metavar="RECIPE", help="a YAML file")
        added.add_argument(
            "overrides", nargs="*", default=[], metavar="key=value", help="such as train.steps=500"
        )
        return added

    def on_run(
        name: str, command: Callable[[argparse.Namespace], int | None], group: Any = commands
    ) -> Any:
        added = add(group, name, command)
        added.add_argument("dir", metavar="DIR", help="a run directory")
        return added

    add(commands, "init", starting.init).add_argument(
        "dir", nargs="?", default=".", metavar="DIR", help="where to write them"
    )
    on_recipe("run", starting.run)
    submit = on_recipe("submit", starting.submit)
    submit.add_argument("--wait", action="store_true", help="follow the run until it ends")
    submit.add_argument("--dry-run", action="store_true", help="check, and print the script")
    on_recipe("rehearse", starting.rehearse).add_argument(
        "--submit", action="store_true", help="on Slurm, and not on this machine"
    )
    on_recipe("plan", planning.plan).add_argument(
        "--json", action="store_true", help="as one JSON object"
    )
    on_run("status", inspecting.status).add_argument(
        "--json", action="store_true", help="as one JSON object"
    )
    on_run("logs", inspecting.logs).add_argument(
        "--rank", type=int, help="print this rank's whole log instead"
    )
    for name, command in (("stacks", visiting.stacks), ("debug", visiting.debug)):
        add(commands, name, command).add_argument(
            "target", metavar="DIR|PID", help="a run directory, or the pid of a plain program"
        )
    on_run("stop", starting.stop)
    on_run("cancel", starting.cancel)
    replica = commands.add_parser("replica", help="Take a replica out of a run, or bring it back.")
    moves = replica.add_subparsers(required=True, metavar="ACTION")
    for name, command in (("leave", replicas.leave), ("join", replicas.join)):
        on_run(name, command, moves).add_argument(
            "number", type=int, metavar="N", help="as in `status --json`"
        )
    checkpoint = commands.add_parser(
        "checkpoint", help="List, verify or export a run's checkpoints."
    )
    actions = checkpoint.add_subparsers(required=True, metavar="ACTION")
    on_run("list", inspecting.checkpoint_list, actions)
    on_run("verify", inspecting.checkpoint_verify, actions)
    export = on_run("export", inspecting.checkpoint_export, actions)
    export.add_argument("out", metavar="OUT", help="a new folder")
    export.add_argument("--step", type=int, help="of the checkpoint; by default the newest")
    export.add_argument("--dtype", choices=("fp32", "bf16"), default="fp32", help="of the weights")
    corpus = commands.add_parser("data", help="Prepare a corpus for training.")
    data.add_arguments(
        add(corpus.add_subparsers(required=True, metavar="ACTION"), "prepare", data.prepare)
    )
    return parser
