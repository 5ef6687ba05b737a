"""`resume`, and the ways back and aside, with real training."""

import shutil

import pytest
import torch

from tests.support.runs import Experiment, cli

pytestmark = [pytest.mark.slow, pytest.mark.long]

ALONE = ["cluster.nodes=1", "cluster.procs_per_node=1", "checkpoint.every_steps=20"]


def test_a_rewound_run_and_a_branch_both_arrive_where_the_first_did(experiment, tmp_path):
    assert experiment.run(*ALONE).returncode == 0
    state, curve = experiment.saved_state(), experiment.curve()

    branch = Experiment(tmp_path / "branch", *ALONE, f"run.start_from={experiment.checkpoint(1)}")
    result = branch.run()
    assert result.returncode == 0, result.stdout + result.stderr
    assert branch.curve() == curve[40:]
    torch.testing.assert_close(branch.saved_state(), state, rtol=0, atol=0)

    assert experiment.cli("checkpoint", "rewind", "run", 20).returncode == 0
    assert (experiment.status()["step"], experiment.curve()) == (20, curve[:20])
    # Without `code`, it is a directory of the first release.
    shutil.rmtree(experiment.dir / "code")
    experiment.dir = shutil.move(experiment.dir, tmp_path / "moved")
    result = cli("resume", experiment.dir, cwd="/")
    assert result.returncode == 0, result.stdout + result.stderr
    assert experiment.events("GenerationStarted")[-1]["step"] == 20
    assert experiment.curve() == curve
    torch.testing.assert_close(experiment.saved_state(), state, rtol=0, atol=0)
