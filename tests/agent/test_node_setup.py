"""Running `slurm.node_setup`."""

import os

import pytest

from monarch_slurm import InputError
from monarch_slurm.agent.node_setup import run_node_setup


def test_node_setup_returns_what_it_exports_and_must_reach_its_end():
    exported = run_node_setup(["export A='two\nlines'", "B=private", "cd /", "unset HOME"])
    assert exported == {k: v for k, v in os.environ.items() if k != "HOME"} | {"A": "two\nlines"}
    for line in ("false", "exit 0"):
        with pytest.raises(InputError, match="node_setup failed"):
            run_node_setup([line])
