from dataclasses import replace

from monarch_slurm import load_recipe
from monarch_slurm.doctor.program import Requirements
from monarch_slurm.doctor.runner import doctor_recipe
from monarch_slurm.rundir import RunDir
from monarch_slurm.slurm.sbatch import sbatch_options
from tests.support.runs import TINY


def test_the_short_job_has_the_resources_and_none_of_the_run(tmp_path):
    settings = ["cluster.nodes=3", "cluster.spare_nodes=1", "slurm.gpus_per_node=8", "env.A=b"]
    recipe = load_recipe(TINY, [*settings, "slurm.extra.time=2-0", "run.hook=mail me"])
    rundir = RunDir(tmp_path)
    own = load_recipe(doctor_recipe(recipe, rundir, Requirements("auto", None, 0, 0), 4))
    theirs, ours = sbatch_options(recipe, rundir), sbatch_options(own, rundir)
    differing = {name for name in theirs | ours if theirs.get(name) != ours.get(name)}
    assert differing == {"job-name", "time", "requeue", "no-requeue"}
    assert (ours["time"], own.env, own.run.hook) == ("20:00", {"A": "b"}, None)
    brief = replace(recipe, slurm=replace(recipe.slurm, time="5", extra={}))
    assert doctor_recipe(brief, rundir, Requirements("auto", None, 0, 0), 4).slurm.time == "5:00"
