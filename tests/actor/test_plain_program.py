"""Actors in a REPL."""

import subprocess
import sys


def test_a_repl_defines_actors_and_survives_their_failure():
    typed = """
from monarch_slurm.actor import *
class Typed(Actor):
    @endpoint
    def divide(self, by): return 6 // by

actor = this_host().spawn_procs().spawn("typed", Typed)
actor.divide.broadcast(0)
type(actor.divide.call_one(1).exception())
respawn(actor).get()
actor.divide.call_one(2).get()
"""
    result = subprocess.run(
        [sys.executable, "-i"], input=typed, capture_output=True, text=True, timeout=60
    )
    assert result.stdout.endswith("SupervisionError'>\n3\n")
    assert "ZeroDivisionError" in result.stderr
