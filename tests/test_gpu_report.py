"""How `make test-gpu` reports what went wrong. CI also runs all of it on a simulated GPU."""

import subprocess
import sys

import psutil
import pytest

from tests import gpu_report
from tests.gpu_report import Outcome, run_python, write_report
from tests.support.runs import REPOSITORY, wait_until

HANGS_WITH_A_CHILD = """
import subprocess, time
print(subprocess.Popen(["sleep", "600"]).pid, flush=True)
time.sleep(600)
"""


@pytest.mark.slow
def test_it_carries_on_after_a_crash_and_a_hang_and_keeps_what_they_printed(tmp_path):
    parts = [
        ("Crash", lambda _: run_python(["-c", "print('12 tokens/s'); 1 / 0"], 60), 1),
        ("Hang", lambda _: run_python(["-c", HANGS_WITH_A_CHILD], 13), 1),
        ("Last", lambda _: Outcome(["it ran"], None), 1),
    ]
    path = tmp_path / "report.txt"
    assert not write_report(path, describe=lambda: (Outcome([], None), 1), parts=parts)
    _, _, crash, hang, last = path.read_text().split("== ")
    assert "12 tokens/s" in crash and "ZeroDivisionError" in crash
    assert "time limit of 13 s" in hang
    assert "it ran" in last and "Failed: Crash; Hang." in last

    def has_ended(pid=int(hang.split()[1])):  # noqa: B008
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(has_ended, timeout=20)


@pytest.mark.slow
def test_the_suites_results_are_listed_with_their_reasons(tmp_path, monkeypatch):
    (tmp_path / "test_some.py").write_text(
        "import pytest, time\n"
        "def test_hung(): time.sleep(600)\n"
        "def test_bad(): raise RuntimeError('no kernel image')\n"
        "def test_good(): pass\n"
        "def test_other(): pytest.skip('needs two GPUs')\n"
        "def test_cut_off(): raise KeyboardInterrupt\n"
        "def test_never_begun(): pass\n"
    )
    suite = [str(tmp_path), "-p", "tests.conftest"]
    monkeypatch.setattr(gpu_report, "SUITE", suite)
    outcome = gpu_report.run_suite(60)
    assert outcome.problem
    assert [line.partition(" (")[0] for line in outcome.lines] == [
        "FAILED  test_hung",
        "    Failed: It took more than 24 s.",
        "FAILED  test_bad",
        "    RuntimeError: no kernel image",
        "passed  test_good",
        "skipped test_other: needs two GPUs",
        "1 passed, 2 failed, 1 skipped, 2 not finished",
    ]


@pytest.mark.slow
def test_tests_that_were_not_selected_do_not_count_as_unfinished(tmp_path, monkeypatch):
    (tmp_path / "test_some.py").write_text("def test_chosen(): pass\ndef test_other(): pass\n")
    monkeypatch.setattr(gpu_report, "SUITE", [str(tmp_path), "-p", "tests.conftest"])
    monkeypatch.setenv("PYTEST_ADDOPTS", "-k test_chosen")
    assert gpu_report.run_suite(60).lines[-1] == "1 passed, 0 failed, 0 skipped, 0 not finished"


def test_the_report_runs_every_file_of_gpu_tests():
    files = {
        str(path.relative_to(REPOSITORY)) for path in REPOSITORY.glob("tests/e2e/gpu/test_*.py")
    }
    assert files - {"tests/e2e/gpu/test_simulation.py"} == set(gpu_report.SUITE)


def test_a_python_without_the_dependencies_gets_a_report_that_names_them(tmp_path):
    command = [sys.executable, "-S", "-m", "tests.gpu_report", "--out", tmp_path / "report.txt"]
    assert subprocess.run(command, cwd=REPOSITORY, capture_output=True).returncode == 1
    assert "lacks torch, numpy, omegaconf" in (tmp_path / "report.txt").read_text()


def test_an_earlier_report_survives_a_failed_attempt_and_a_bad_limit(tmp_path):
    (report := tmp_path / "report.txt").write_text("earlier")
    command = [sys.executable, "-S", "-m", "tests.gpu_report", "--out", report, "--minutes"]
    assert subprocess.run([*command, "0"], cwd=REPOSITORY, capture_output=True).returncode == 2
    assert subprocess.run([*command, "1"], cwd=REPOSITORY, capture_output=True).returncode == 1
    assert (tmp_path / "report.txt.old").read_text() == "earlier"
