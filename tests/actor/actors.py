"""The actors of the tests. They run the functions that they are sent."""

import inspect
import os
import subprocess
import sys
import textwrap

from monarch_slurm.actor import Actor, Channel, concurrent_endpoint, endpoint
from tests.support.runs import REPOSITORY


class Notebook(Actor):
    def __init__(self, first=None):
        self.notes = [first]

    @endpoint
    def note(self, value):
        self.notes.append(value)

    @endpoint
    def notes_taken(self):
        return self.notes

    @endpoint
    def run(self, function):
        return function(self)

    @endpoint(explicit_response_port=True)
    def with_port(self, port, function):
        function(port)

    def open_gate(self):
        port, self.gate = Channel.open()
        return port

    def unmarked(self):
        return "reached"


class AsyncNotebook(Actor):
    def __init__(self):
        self.notes = []

    @endpoint
    async def run(self, function):
        result = function(self)
        return await result if inspect.isawaitable(result) else result

    @concurrent_endpoint
    async def run_beside(self, function):
        return await function(self)


def start_program(folder, code, *options, **streams):
    """A plain script, with the actor API and these actors imported."""
    path = folder / "program.py"
    header = "import os, sys, time\nfrom monarch_slurm.actor import *\n"
    path.write_text(f"{header}from tests.actor.actors import Notebook\n{textwrap.dedent(code)}")
    streams = {
        "stdin": subprocess.DEVNULL,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.PIPE,
    } | streams
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY)}
    return subprocess.Popen(
        [sys.executable, "-u", *options, path], text=True, env=environment, **streams
    )


def run_program(folder, code):
    with start_program(folder, code) as process:
        try:
            output, errors = process.communicate(timeout=240)
        finally:
            process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, output, errors)
