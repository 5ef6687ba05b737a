"""Jobs in a real Apptainer image, which has no Slurm and no copy of our package."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

from monarch_slurm.slurm.container_main import FALLBACK_HOME
from tests.support.runs import wait_until

pytestmark = [pytest.mark.slurm, pytest.mark.slow]

PROGRAM = """
import json, os, shutil, time
from monarch_slurm.actor import Actor, all_hosts, endpoint

class Witness(Actor):
    @endpoint
    def look(self):
        cache = os.environ["MIOPEN_USER_DB_PATH"]
        return {
            "image": os.path.exists("/marker"),
            "scontrol": shutil.which("scontrol"),
            "staged": os.environ["STAGED"],
            "path": os.environ["PATH"].split(":")[0],
            "preset": os.environ["GPU_MAX_HW_QUEUES"],
            "cache": os.path.isdir(cache) and cache.split("/")[-3],
        }

seen = all_hosts().spawn_procs().spawn("witness", Witness).look.call().get()
with open("seen.jsonl", "a") as file:
    print(json.dumps(list(seen.values())), file=file)
while not os.path.exists("released"):
    time.sleep(0.1)
"""


@pytest.fixture(scope="session")
def image(tmp_path_factory):
    """The overrides that name it. It borrows the host's libraries and Python, but no program."""
    apptainer = shutil.which("apptainer")
    if not apptainer:
        (pytest.fail if os.environ.get("REQUIRE_APPTAINER") else pytest.skip)("needs apptainer")
    root = tmp_path_factory.mktemp("image") / "root"
    for name in ("usr/bin", "etc", "tmp", "proc", "sys", "dev", "root", "var/tmp"):
        (root / name).mkdir(parents=True)
    for name in ("bin", "lib", "lib64"):
        (root / name).symlink_to(f"usr/{name}")
    for name in ("sh", "bash", "env"):
        shutil.copy(shutil.which(name), root / "usr/bin" / name)
    (root / "marker").write_text("still there")
    for name in ("etc/passwd", "etc/group", "etc/hosts", "etc/resolv.conf"):
        (root / name).touch()
    file = root.with_name("image.sif")
    subprocess.run([apptainer, "--quiet", "build", file, root], check=True, timeout=120)
    borrowed = [
        "/usr/lib",
        "/usr/lib64",
        sysconfig.get_path("stdlib"),
        Path(torch.__file__).parents[1],
    ]
    borrowed += [os.path.realpath(sys.executable), Path(sys.base_prefix, "lib")]
    borrowed += [Path(sys.base_prefix, "bin")] if sys.base_prefix != "/usr" else []
    binds = ",".join(dict.fromkeys(str(path) for path in borrowed if os.path.exists(path)))
    arguments = ["--userns", "--no-home", "--cleanenv", f"--bind={binds}"]
    return [
        f"slurm.container={file}",
        f"slurm.container_args={json.dumps(arguments)}",
        f"slurm.python={sys.executable}",
    ]


def witness(job):
    (job.folder / "program.py").write_text(PROGRAM)
    lines = ["export STAGED=$SLURMD_NODENAME PATH=/staged:$PATH", "echo $STAGED >>set-up.txt"]
    job.overrides += ["run.program=program.py", "cluster.presets=mi300x"]
    job.overrides += [f"slurm.node_setup={json.dumps(lines)}", "slurm.setup=echo job >>set-up.txt"]
    job.overrides += [f"cluster.cache_dir={job.folder}/disk-$SLURMD_NODENAME"]


def sightings(job, count):
    path = job.folder / "seen.jsonl"
    wait_until(
        lambda: job.events("Finished") or (path.exists() and path.read_text().count("\n") == count)
    )
    assert not job.events("Finished"), job.events("Finished")
    return json.loads(path.read_text().splitlines()[-1])


def test_a_job_in_a_container_is_preempted_and_resumes(job, image, undisturbed):
    job.plant(hold_at=25)
    job_id = job.submit(*image)
    worker = job.wait_until_held(20)["workers"][-1]
    inside = job.cluster("on", worker["host"], "ls", f"/proc/{worker['pid']}/root/usr/bin")
    assert "bash" in inside.split() and "scontrol" not in inside.split()
    job.cluster("run", "sbatch", "-p", "urgent", "-N4", "--exclusive", "-o/dev/null", "--wrap=true")
    job.wait_for("Interrupted")
    marker = f"/proc/{worker['pid']}/root/marker"  # the signal has also reached the image's server
    assert job.cluster("on", worker["host"], "cat", marker) == "still there"
    job.release()
    status = job.finish()
    [recovery] = status["recoveries"]
    assert (status["job_id"], recovery["cause"], recovery["steps_lost"]) == (
        job_id,
        "preemption",
        0,
    )
    job.assert_same_result_as(undisturbed)


VERSIONS = """
import json
from monarch_slurm.actor import Actor, all_hosts, endpoint

class Witness(Actor):
    @endpoint
    def look(self):
        names = "omegaconf yaml psutil cloudpickle torch upgraded mine".split()
        return {name: __import__(name).__file__ for name in names}

seen = all_hosts().spawn_procs().spawn("witness", Witness).look.call().get()
with open("files.json", "w") as file:
    json.dump(next(iter(seen.values())), file)
"""


def test_an_image_that_lacks_packages_and_sets_pythonpath_with_a_venv_on_top(job, image):
    """As on LUMI, the image's packages are found only through its PYTHONPATH."""
    packages, venv, mine = (job.folder / name for name in ("packages", "venv", "mine"))
    packages.mkdir()
    lacking = ("omegaconf", "antlr4", "yaml", "pyyaml", "psutil", "tqdm", "monarch_slurm")
    for path in Path(torch.__file__).parents[1].iterdir():
        if not path.name.lower().startswith(lacking):
            (packages / path.name).symlink_to(path)
    (packages / "omegaconf.py").write_text("__version__ = '2.1.2'")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    [in_venv] = venv.glob("lib/*/site-packages")
    mine.mkdir()
    for path in (packages / "upgraded.py", in_venv / "upgraded.py", mine / "mine.py"):
        path.touch()
    (job.folder / "program.py").write_text(VERSIONS)
    container, arguments, _ = image
    arguments = [*json.loads(arguments.partition("=")[2]), f"--env=PYTHONPATH={packages}"]
    keys = [container, f"slurm.container_args={json.dumps(arguments)}", f"env.PYTHONPATH={mine}"]
    job.submit(
        *keys, f"slurm.python={venv}/bin/python", "run.program=program.py", "cluster.nodes=1"
    )
    status = job.finish()
    assert status["state"] == "completed", status["error"]
    files = json.loads((job.folder / "files.json").read_text())
    homes = dict.fromkeys(("omegaconf", "yaml", "psutil"), FALLBACK_HOME)
    homes |= {"cloudpickle": packages, "torch": packages, "upgraded": in_venv, "mine": mine}
    assert {name for name, home in homes.items() if not files[name].startswith(f"{home}/")} == set()


@pytest.mark.long
def test_a_container_that_loses_the_first_node_gets_a_successor_elsewhere(job, image):
    witness(job)
    job.submit(*image, "slurm.extra.no-requeue=true")
    first = sightings(job, 1)
    assert [(seen["image"], seen["scontrol"], seen["path"]) for seen in first] == 2 * [
        (True, None, "/staged")
    ]
    job.cluster("kill", first[0]["staged"])
    assert first[0]["staged"] not in [seen["staged"] for seen in sightings(job, 2)]
    job.release()
    assert job.finish()["state"] == "completed"
    assert len(job.events("JobQueued")) == 2
    job.assert_nothing_left()


@pytest.mark.long
def test_the_two_steps_that_pyxis_needs_with_apptainer_in_its_place(job, image):
    witness(job)
    (job.folder / "launcher.py").write_text(
        """
import dataclasses, os, sys
from monarch_slurm.cli import main
from monarch_slurm.slurm import container

def options(slurm, paths):
    slurm = dataclasses.replace(slurm, container_runtime="apptainer")
    return container.apptainer_command(slurm, paths, os.environ)

container.pyxis_options = options
sys.exit(main(sys.argv[1:]))
"""
    )
    keys = [*job.overrides, *image, "slurm.container_runtime=pyxis"]
    command = shlex.join([sys.executable, "launcher.py", "run", str(job.recipe), *keys])
    job_id = job.call("sbatch", "--parsable", "-N2", f"--wrap=exec {command}").stdout.strip()
    first = sightings(job, 1)
    assert [(seen["image"], seen["path"]) for seen in first] == 2 * [(True, "/staged")]
    assert len(job.cluster("run", "squeue", "-hs", "-o", "%i").split()) == 3  # with the batch step
    job.cluster.kill(job.status()["controller"])
    sightings(job, 2)
    job.release()
    status = job.finish()
    assert (status["state"], status["job_id"], status["requeues"]) == ("completed", job_id, 1)
    job.assert_nothing_left()


@pytest.mark.long
def test_an_image_without_the_named_python_ends_the_job(job, image):
    witness(job)
    job.submit(*image, "slurm.python=absent-python")
    status = job.finish()
    assert (status["state"], status["requeues"]) == ("failed", 0)
    assert "slurm.container did not start" in status["error"]


@pytest.mark.long
def test_what_a_node_sets_up_reaches_its_own_workers(job):
    witness(job)
    job.sbatch()
    seen = sightings(job, 1)
    job.release()
    assert job.finish()["state"] == "completed"
    nodes = [one["staged"] for one in seen]
    assert sorted((job.folder / "set-up.txt").read_text().split()) == ["job", *sorted(set(nodes))]
    assert [(one["path"], one["preset"], one["cache"]) for one in seen] == [
        ("/staged", "2", f"disk-{node}") for node in nodes
    ]


def test_a_line_that_fails_on_one_node_ends_the_job_and_names_the_node(job):
    witness(job)
    job.submit("slurm.extra.nodelist=node2,node3", "slurm.node_setup=test $SLURMD_NODENAME = node2")
    status = job.finish()
    assert (status["state"], status["requeues"]) == ("failed", 0)
    assert "On node3, slurm.node_setup failed" in status["error"]
    assert "status 1 from: <slurm.node_setup[0]>" in status["error"]
    assert "status 1 from: test $SLURMD_NODENAME" in (job.dir / "logs/agent-1.log").read_text()
    job.assert_nothing_left()
