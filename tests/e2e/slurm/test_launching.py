import json
import sys

import pytest

from tests.support.runs import wait_until

pytestmark = [pytest.mark.slurm, pytest.mark.slow]

AWKWARD = """a b 'c' "d" $(touch injected) `touch injected` \\ #e;"""


def assert_trained_on_two_nodes(job, undisturbed):
    generation = job.events("GenerationStarted")[-1]
    assert len(set(generation["hosts"])) == 2
    assert [len(pids) for pids in generation["pids"]] == [2, 2]
    losses = job.losses()
    assert losses[-1] < losses[0] - 2
    job.assert_same_result_as(undisturbed)


def test_sbatch_trains_on_the_allocation(job, undisturbed):
    job_id = job.sbatch(overrides=["cluster.nodes=1", "slurm.setup=echo ${SLURM_JOB_ID} > seen"])
    assert job.finish()["job_id"] == job_id
    assert job.cluster.job_state(job_id) == "COMPLETED"
    assert (job.folder / "seen").read_text().strip() == job_id
    assert_trained_on_two_nodes(job, undisturbed)


def test_submit_trains_and_awkward_values_stay_text(job, undisturbed):
    job.dir = job.folder / "a run's $(touch injected) 100% é"
    job.env["SBATCH_PARTITION"] = "absent"
    result = job.cli(
        "submit",
        job.recipe,
        "--wait",
        *job.overrides,
        f"run.dir={job.dir}",
        f"run.name={AWKWARD}",
        f"slurm.extra.comment={AWKWARD}",
        f"env.AWKWARD={AWKWARD}\ntouch injected",
        "slurm.partition=gpu",
        "slurm.time=12:00:00",
        "slurm.setup=['WORD=${UNSET:-fallback}', 'if true; then', 'echo ${WORD} > seen', 'fi']",
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Run completed." in result.stdout
    shown = job.cluster("run", "squeue", "-h", "-t", "all", "-o", "%j|%k|%l|%P")
    assert shown == f"{AWKWARD}|{AWKWARD}|12:00:00|gpu"
    assert (job.folder / "seen").read_text() == "fallback\n"
    assert not (job.folder / "injected").exists()
    job.finish()
    assert_trained_on_two_nodes(job, undisturbed)


def test_python_submits_exits_and_attaches_later(job, undisturbed):
    submit = (
        "import monarch_slurm, sys; print(monarch_slurm.submit(sys.argv[1], sys.argv[2:]).job_id)"
    )
    job_id = job.call(sys.executable, "-c", submit, job.recipe, *job.overrides).stdout.strip()
    attach = (
        "import json, monarch_slurm, sys;"
        "run = monarch_slurm.Run(sys.argv[1]); status = run.wait();"
        "print(json.dumps([run.job_id, status.state, status.step, 'torch' in sys.modules]))"
    )
    result = job.call(sys.executable, "-c", attach, job.dir)
    assert json.loads(result.stdout) == [job_id, "completed", 60, False]
    job.finish()
    assert_trained_on_two_nodes(job, undisturbed)


def test_run_adopts_an_interactive_allocation(job):
    command = ["monarch-slurm", "run", job.recipe, *job.overrides, "cluster.procs_per_node=1"]
    result = job.call("salloc", "-N2", *command, "train.steps=3")
    assert result.returncode == 0, result.stdout + result.stderr
    assert job.events("GenerationStarted")[0]["hosts"] == ["node1", "node2"]


@pytest.mark.parametrize(
    ("line", "shown"), [("false", "false"), ("cd /absent && echo unreachable", "<slurm.setup[0]>")]
)
def test_a_failing_setup_line_ends_the_job(job, line, shown):
    job_id = job.submit(f"slurm.setup=['{line}', 'touch went-on']")
    status = job.finish()
    assert (status["state"], status["requeues"]) == ("failed", 0)
    assert f"slurm.setup: status 1 from: {shown}" in status["error"]
    assert f"slurm.setup: status 1 from: {line}" in (job.dir / f"logs/job-{job_id}.log").read_text()
    assert not (job.folder / "went-on").exists()


def test_a_failing_setup_line_ends_an_adopted_job_too(job):
    job.sbatch(overrides=["slurm.setup=false"])
    status = job.finish()
    assert (status["state"], status["requeues"]) == ("failed", 0)
    assert "slurm.setup" in status["error"]


def test_asking_for_gpus_and_finding_none_is_an_error(job):
    job.submit("cluster.device=auto", "slurm.gpus_per_node=mi300x:2")
    status = job.finish()
    assert (status["state"], status["step"], status["requeues"]) == ("failed", 0, 0)
    assert "finds no GPU on node1" in status["error"]


def test_what_slurm_refuses_is_bad_input_and_leaves_nothing(job):
    for override in ("slurm.partition=absent", "cluster.nodes=9", "slurm.extra.no-such-option=1"):
        result = job.cli("submit", job.recipe, *job.overrides, override)
        assert result.returncode == 2, result.stdout
        assert "Slurm refused the job" in result.stderr
    assert not job.dir.exists()
    assert job.cluster.queue() == []


@pytest.mark.parametrize("text", ["90", "30:00", "12:00:00", "2-12", "1-02:30", "1-02:03:00"])
def test_slurm_reads_a_time_as_we_do(job, text):
    from monarch_slurm.recipe.time_limit import parse_time_limit

    job_id = job.submit(f"slurm.time={text}", "slurm.extra.hold=true")
    shown = job.cluster("run", "squeue", "-h", "-j", job_id, "-o", "%l")
    assert parse_time_limit(shown) == parse_time_limit(text)


def test_a_queued_job_holds_its_directory(job):
    job_id = job.submit("slurm.extra.hold=true")
    assert job.status()["state"] == "pending"
    for command in ("submit", "run"):
        result = job.cli(command, job.recipe, *job.overrides)
        assert result.returncode == 2
        assert f"in use by job {job_id}" in result.stderr
    intruder = job.sbatch()
    wait_until(lambda: job.cluster.job_state(intruder) == "FAILED")
    assert job.status()["job_id"] == job_id
