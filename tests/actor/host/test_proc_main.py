"""What a program does first: annotations, bootstraps, imports and process groups."""

import os
import sys
import threading
import time
import typing

import pytest

from monarch_slurm import actor
from monarch_slurm.actor import this_host, this_proc
from monarch_slurm.spmd import init_process_group, setup_torch_elastic_env
from tests.actor.actors import Notebook


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *[(name, Notebook) for name in ("ActorMesh", "ValueMesh", "Future")],
        *[(name, int) for name in ("Channel", "Port", "PortReceiver")],
        ("Endpoint", ([int], str)),
        ("Endpoint", (..., str)),
        ("Accumulator", ([int], str, list)),
    ],
)
def test_monarchs_generic_classes_take_type_arguments(name, arguments):
    cls = getattr(actor, name)
    assert typing.get_origin(cls[arguments]) is cls


def test_a_bootstrap_can_use_its_own_proc_and_still_comes_before_other_actors():
    def bootstrap():
        helper = this_proc().spawn("helper", Notebook)
        nested = lambda _: this_proc().spawn("nested", Notebook, "ready").notes_taken.call_one()  # noqa: E731
        notes = helper.run.call_one(lambda self: nested(self).get()).get()
        setup_torch_elastic_env(this_proc())
        os.environ["BOOTSTRAPPED"] = notes[0]

    def look(_):
        is_main = threading.current_thread() is threading.main_thread()
        return os.getenv("BOOTSTRAPPED"), os.getenv("WORLD_SIZE"), is_main

    procs = this_host().spawn_procs(bootstrap=bootstrap)
    try:
        assert procs.spawn("first", Notebook).run.call_one(look).get(30) == ("ready", "1", True)
    finally:
        procs.stop().get(30)


def test_an_actor_never_sees_a_package_that_another_is_still_importing(tmp_path, monkeypatch):
    (package := tmp_path / "large").mkdir()
    (package / "__init__.py").write_text(
        "import time\ntime.sleep(0.5)\nSIZE = 7\nfrom large.part import size\n"
    )
    (package / "part.py").write_text("from large import SIZE\nsize = SIZE\n")
    monkeypatch.syspath_prepend(tmp_path)

    def whole(_):
        import large

        return large.size

    def part(_):
        while "large" not in sys.modules:
            time.sleep(0.001)
        from large.part import size

        return size

    procs = this_host().spawn_procs()
    calls = [procs.spawn("importer", Notebook).run.call_one(way) for way in (part, whole)]
    try:
        assert [call.get(30) for call in calls] == [7, 7]
    finally:
        procs.stop().get(30)


@pytest.mark.slow
def test_a_process_group_can_be_made_while_an_actor_imports_torch():
    class Summer(Notebook):
        def __init__(self):
            import torch

            self.one = torch.ones(1)

    def total(self):
        import torch.distributed

        torch.distributed.all_reduce(self.one)
        return self.one.item()

    procs = this_host().spawn_procs({"gpus": 2})
    try:
        summers = procs.spawn("summers", Summer)
        init_process_group(procs).get(240)
        assert summers.run.call(total).get(60).values() == [2, 2]
    finally:
        procs.stop().get(30)
