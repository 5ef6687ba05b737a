"""What agents do when they have lost the controller."""

from types import SimpleNamespace

import pytest

from monarch_slurm import load_recipe
from monarch_slurm.agent import agent as agent_module
from monarch_slurm.agent.takeover import is_quorum
from tests.support.runs import SMALL


def test_only_a_majority_or_a_half_that_reaches_slurm_may_take_over():
    def may(reached, voters, slurm):
        return is_quorum(set(reached), set(range(voters)), lambda: slurm)

    assert may([1, 2], 3, slurm=False) and may([1], 2, slurm=True)
    assert not may([1], 3, slurm=True) and not may([1], 2, slurm=False)


@pytest.mark.slow
def test_agents_without_a_majority_stay_within_slurms_rate_limit(monkeypatch):
    """Here the lowest survivor never ends the job, so each of the others gets its turn."""
    survivors = range(600, 700)

    def time_of_first_call(node):
        now = 0

        def sleep(seconds):
            nonlocal now
            now += seconds

        def poll(nodes):
            return {other: "waiting" for other in nodes if other in survivors}

        monkeypatch.setattr(
            agent_module, "time", SimpleNamespace(monotonic=lambda: now, sleep=sleep)
        )
        agent = agent_module.Agent.__new__(agent_module.Agent)
        run_state = SimpleNamespace(job_epoch=1, lost_nodes=[], update=lambda _: None)
        vars(agent).update(
            _rundir=None,
            _job_epoch=1,
            _node=node,
            _nodes=range(1024),
            _recipe=recipe,
            _peers=SimpleNamespace(poll=poll),
            _run_state=run_state,
            _reaches_slurm=lambda: True,
            _finish_job=lambda: vars(run_state).update(job_epoch=None),
        )
        agent._find_controller(None)
        return now

    recipe = load_recipe(SMALL)
    monkeypatch.setattr(agent_module.rendezvous, "look_up", lambda *_: None)
    monkeypatch.setattr(agent_module.liveness, "seconds_silent", lambda *_: 1e9)
    first, *others = map(time_of_first_call, survivors)
    assert first < 70 + recipe.recovery.heartbeat_timeout
    assert min(others) > first + 5
    assert 2 * len(others) <= 30 + 2 * (max(others) - min(others))  # each makes two calls
