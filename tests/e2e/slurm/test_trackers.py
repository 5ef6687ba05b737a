"""A tracker's run goes on through a requeue. The nodes reach no server, so MLflow uses files."""

import pytest

from tests.support.trackers import NO_TELEMETRY, mlflow_curve, mlflow_runs, require_libraries

pytestmark = [pytest.mark.slurm, pytest.mark.slow, pytest.mark.long]


def test_a_requeued_job_continues_the_run_whose_address_its_setup_exports(job, monkeypatch):
    require_libraries()
    store = {"MLFLOW_TRACKING_URI": f"{job.folder}/mlruns", "MLFLOW_ALLOW_FILE_STORE": "true"}
    for name, value in (store | NO_TELEMETRY).items():
        monkeypatch.setenv(name, value)  # for this process only: the job has its own environment
    exports = " ".join(f"{name}={value}" for name, value in (store | NO_TELEMETRY).items())
    job.plant(pause_at=[25])
    job.sbatch(overrides=["logging.mlflow=exp", f"slurm.setup=export {exports}"])
    job.cluster.kill(job.paused_at(25)["workers"][3])
    job.go_on(25)
    status = job.finish()
    assert (status["state"], status["requeues"]) == ("completed", 1)
    (run,) = mlflow_runs()
    assert (mlflow_curve(run), run.info.status) == (job.curve(), "FINISHED")
