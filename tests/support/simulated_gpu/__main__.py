"""Runs a command with simulated GPUs in it and in all its descendants."""

import argparse
import os
import sys

from tests.support.simulated_gpu import UnavailableError, variables


def main():
    parser = argparse.ArgumentParser("python -m tests.support.simulated_gpu", description=__doc__)
    parser.add_argument("count", type=int, metavar="N", help="the number of devices")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND")
    arguments = parser.parse_args()
    if arguments.count < 1 or not arguments.command:
        parser.error("give a number of devices of at least 1, and then a command")
    try:
        environment = os.environ | variables(arguments.count)
        os.execvpe(arguments.command[0], arguments.command, environment)
    except (UnavailableError, OSError) as error:
        sys.exit(f"Cannot run {arguments.command[0]} on simulated GPUs: {error}")


if __name__ == "__main__":
    main()
