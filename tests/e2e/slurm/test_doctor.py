import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from monarch_slurm.node.versions import torch_build
from tests.support.runs import wait_until

pytestmark = [pytest.mark.slurm, pytest.mark.slow]

ONE_WORKER = "cluster.procs_per_node=1"
# The cluster's GPUs are placeholders. A CPU-only torch is told so, and goes on without them.
IS_CPU_ONLY = torch_build().is_cpu_only
WITH_GPUS = ["slurm.gpus_per_node=2", "cluster.device=auto"] if IS_CPU_ONLY else []


def make_read_only(cluster, node, folder):
    cluster("on", node, "mount", "--bind", "-o", "ro", folder, folder)


def examine(job, *arguments):
    result = job.cli("doctor", "--json", job.recipe, *job.overrides, *arguments)
    assert result.stdout, result.stderr
    report = json.loads(result.stdout)
    assert result.returncode == (not report["ok"])
    return report


def texts(report, level):
    return "\n".join(
        f"{','.join(item['nodes'])} {item['check']}: {item['text']}"
        for item in report["findings"]
        if item["level"] == level
    )


def test_a_short_job_names_a_slow_node_and_a_broken_one(job):
    cluster = job.cluster
    shaping = ["tbf", "rate", "24mbit", "burst", "64kb", "latency", "500ms"]
    cluster("on", "node2", "tc", "qdisc", "add", "dev", "eth0", "root", *shaping)
    make_read_only(cluster, "node3", job.folder)

    nodes = ["cluster.nodes=3", "cluster.spare_nodes=1", ONE_WORKER]
    report = examine(job, "--submit", *nodes, *WITH_GPUS)

    assert report["bad_nodes"] == ["node2", "node3"], report
    assert "node2 all-reduce: its network is slow" in texts(report, "broken")
    assert "node3 node: it wrote no log" in texts(report, "broken")
    assert ("CPU-only build" in texts(report, "broken")) == IS_CPU_ONLY
    assert "right on 3 worker(s)" in texts(report, "ok")
    assert "has 10 s to save (the GraceTime" in texts(report, "warning")
    assert all(item["fix"] for item in report["findings"] if item["level"] != "ok")
    assert not job.dir.exists()
    wait_until(lambda: not cluster.queue(), timeout=60)

    # The login node's checks queue nothing.
    report = examine(job, "cluster.nodes=5", "slurm.gpus_per_node=2")
    assert "main takes jobs of 1 to 4 nodes, not 5" in texts(report, "broken")
    assert "Slurm refused the job" in texts(examine(job, "slurm.extra.mem=999G"), "broken")
    assert not cluster.queue()

    # The quick check sees the same fault, and only there.
    for folder in ("journal", "control"):
        (job.dir / folder).mkdir(parents=True)
    code = "import monarch_slurm as m, monarch_slurm.node.health_check as c, sys\n"
    code += "print(c.quick_check(m.load_recipe(sys.argv[1], sys.argv[2:])))"
    check = [sys.executable, "-c", code, job.recipe, f"run.dir={job.dir}", "cluster.device=cpu"]
    assert cluster("on", "node1", *check) == "None"
    assert "Read-only file system" in cluster("on", "node3", *check)


@pytest.mark.long
def test_a_sound_allocation_passes_and_leaves_nothing(job):
    command = [sys.executable, "-m", "monarch_slurm", "doctor", job.recipe, *job.overrides]
    result = job.call("salloc", "--nodes=3", "--ntasks-per-node=1", "--cpus-per-task=2", *command)
    assert result.returncode == 0, result.stdout + result.stderr
    for words in ("right on 6 worker(s)", "within a node", "between two nodes", "3 node(s)"):
        assert words in result.stdout
    assert list(job.folder.iterdir()) == []


@pytest.mark.long
def test_a_node_that_dies_during_the_checks_is_named(job):
    kill = job.folder / "kill-node3"
    # Its worker waits at its start, so that the plug is pulled at a known moment.
    (job.folder / "sitecustomize.py").write_text(
        "import pathlib, socket, time\n"
        "if socket.gethostname() == 'node3':\n"
        f"    pathlib.Path({str(kill)!r}).touch(); time.sleep(999)\n"
    )
    settings = ["--submit", "cluster.nodes=3", ONE_WORKER, f"env.PYTHONPATH={job.folder}"]
    with ThreadPoolExecutor() as threads:
        examined = threads.submit(examine, job, *settings)
        wait_until(lambda: kill.exists() or examined.done())
        job.cluster("kill", "node3")
        report = examined.result()
    assert report["bad_nodes"] == ["node3"], report
    assert "between two nodes" in texts(report, "ok")


@pytest.mark.long
def test_nodes_that_keep_the_checks_from_starting_are_named(job):
    picky = 'slurm.node_setup=["test $(hostname) != node2"]'
    assert examine(job, "--submit", "slurm.extra.nodelist=node[1-2]", picky)["bad_nodes"] == [
        "node2"
    ]
    make_read_only(job.cluster, "node1", job.folder)
    report = examine(job, "--submit", "slurm.extra.nodelist=node[1-2]")
    assert report["bad_nodes"] == ["node1"], report
