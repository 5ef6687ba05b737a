import pytest

from tests.frozen_code.projects import RECIPE, write


@pytest.fixture
def project(tmp_path, monkeypatch):
    (folder := tmp_path / "my prøject").mkdir()
    monkeypatch.chdir(folder)
    write(folder, {"recipe.yaml": RECIPE, "bin/main.py": "import helper", "bin/helper.py": "x = 1"})
    return folder
