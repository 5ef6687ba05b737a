import pytest

from monarch_slurm.cli import main
from tests.support.run_directories import Campaign


@pytest.fixture
def campaign(tmp_path):
    """A local run of two nodes and a spare, whose process is this one."""
    made = Campaign(tmp_path / "run", spares=1, gpus=2)
    made.start_job(job_id=None)
    return made


@pytest.fixture
def say(capsys):
    def call(*arguments, exits=0):
        assert main([*map(str, arguments)]) == exits
        return "".join(capsys.readouterr())

    return call
