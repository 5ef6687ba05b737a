import gc

import pytest

from monarch_slurm.controller import metrics_log, node_checks
from tests.controller.fakes import FakeRun, InlineExecutor


@pytest.fixture
def make_run(tmp_path, monkeypatch):
    monkeypatch.setattr(metrics_log, "ThreadPoolExecutor", InlineExecutor)
    monkeypatch.setattr(node_checks, "corpus_has_changed", lambda *_: False)
    monkeypatch.setattr(gc, "collect", lambda: 0)  # with torch loaded, it takes most of the time
    return lambda *settings, **options: FakeRun(tmp_path / "run", *settings, **options)
