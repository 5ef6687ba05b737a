import os
import subprocess

import pytest

from monarch_slurm import InputError, load_recipe
from monarch_slurm.cli import main
from monarch_slurm.rundir import RunDir
from monarch_slurm.slurm.srun import after_setup, srun_options
from tests.support.runs import SMALL


@pytest.fixture
def directives(capsys, tmp_path):
    def of(*overrides):
        assert main(["submit", str(SMALL), f"run.dir={tmp_path}/run", "--dry-run", *overrides]) == 0
        assert not (tmp_path / "run").exists()
        lines = capsys.readouterr().out.splitlines()
        return [line.removeprefix("#SBATCH --") for line in lines if line.startswith("#SBATCH")]

    return of


def test_only_the_needed_directives_are_emitted(directives, tmp_path):
    assert directives() == [
        "job-name=small",
        "nodes=1",
        "ntasks-per-node=1",
        "cpus-per-task=2",
        "requeue",
        f"output={tmp_path}/run/logs/job-%j.log",
        "open-mode=append",
    ]


def test_any_directive_can_be_added_changed_or_removed(directives):
    extra = "{exclusive: true, mail_type: END, cpus_per_task: null, open-mode: false, nodes: 1-1}"
    emitted = set(directives(f"slurm.extra={extra}", "slurm.gpus_per_node=8"))
    assert emitted - set(directives()) == {
        "exclusive",
        "mail-type=END",
        "nodes=1-1",
        "gpus-per-node=8",
    }
    assert set(directives()) - emitted == {"cpus-per-task=2", "open-mode=append", "nodes=1"}


@pytest.mark.parametrize("key", ["run.name", "slurm.partition", "slurm.extra.comment", "run.dir"])
def test_a_line_break_cannot_escape_from_a_directive(key, capsys):
    assert main(["submit", "--dry-run", str(SMALL), f"{key}=a\ntouch injected"]) == 2
    assert "line break" in capsys.readouterr().err


def test_srun_options_can_be_added_and_removed(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_CPUS_PER_NODE", "64(x2),56")
    slurm = load_recipe(
        SMALL, ["slurm.srun_args=[--mpi, none]", "slurm.srun_without=cpu-bind"]
    ).slurm
    options = srun_options(slurm, RunDir("run"), nodes=3)
    assert options[-2:] == ["--mpi", "none"]
    assert "--cpus-per-task=56" in options
    assert not any("cpu-bind" in option for option in options)


@pytest.mark.parametrize(
    ("lines", "output"),
    [
        (["export A=1 # note", "echo ${A} ${B:-2}"], "1 2\nend\n"),
        (["if false; then", "echo no", "else", "echo yes", "fi"], "yes\nend\n"),
        (["cat <<TEXT\nfalse\nTEXT", "echo a \\", "b"], "false\na b\nend\n"),
        (["false || true", "", "# only a comment"], "end\n"),
        (["false && true", "echo no"], ""),
        (["for x in 1 2; do\nfalse\necho no\ndone"], ""),
        (["module-that-is-absent load rocm"], ""),
    ],
)
def test_setup_lines_run_unchanged_and_a_failing_one_stops_the_rest(lines, output):
    command, variables = after_setup(lines, ["echo", "end"])
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert (result.stdout, result.returncode == 0) == (output, bool(output))


def test_broken_shell_is_refused_before_it_queues():
    with pytest.raises(InputError, match="not valid shell"):
        after_setup(["echo 'unclosed"], ["true"])


def test_init_leaves_existing_files_alone(tmp_path, capsys):
    assert main(["init", str(tmp_path)]) == 0
    (tmp_path / "recipes/tiny.yaml").write_text("mine")
    assert main(["init", str(tmp_path)]) == 0
    assert (tmp_path / "recipes/tiny.yaml").read_text() == "mine"
    assert (tmp_path / "sbatch/train.sbatch").exists()


def test_the_tasks_of_a_surrounding_job_do_not_concern_a_new_one(directives, monkeypatch):
    usual = directives()
    monkeypatch.setenv("SLURM_NTASKS_PER_NODE", "8")
    monkeypatch.setenv("SLURM_GPUS_PER_TASK", "1")
    assert directives() == usual
