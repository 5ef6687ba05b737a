import os

import pytest

from tests.support.trackers import WandbServer, local_variables, require_libraries


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """Every test has a W&B server and an MLflow store of its own, and none of the user's."""
    require_libraries()
    made = WandbServer()
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    for name, value in local_variables(tmp_path, made).items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text("some words\n" * 2000)
    yield made
    made.close()
