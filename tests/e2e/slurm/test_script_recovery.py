"""Scripts that use `Loop` or `RecoveryCallback` end as if nothing had failed."""

import pytest

from tests.support.script_faults import (
    LIGHTNING_SCRIPT,
    LOOP_SCRIPT,
    TRAINER_SCRIPT,
    rehearse_script,
    survive_faults,
)

pytestmark = [pytest.mark.slow, pytest.mark.long]

SCRIPTS = {"loop": [LOOP_SCRIPT], "transformers": [TRAINER_SCRIPT], "lightning": [LIGHTNING_SCRIPT]}
"""Each script with its arguments."""


@pytest.mark.slurm
@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_survives_a_kill_a_lost_node_and_a_preemption(job, name):
    survive_faults(job, *SCRIPTS[name])


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_passes_its_rehearsal(experiment, name):
    rehearse_script(experiment, *SCRIPTS[name])
