"""Draws docs/recovery.svg from a run on the test cluster, in which a worker, a node and the
controller are killed. It needs root, as the cluster does.

python -m tests.benchmarks.picture [--folder FOLDER]
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

from monarch_slurm.report.analysis import RunAnalysis
from monarch_slurm.report.html_report import TEMPLATES, Curve, Lanes, Plot, Scale, downsample
from monarch_slurm.rundir import RunDir
from monarch_slurm.rundir.tfevents import read_series
from tests.e2e.slurm.conftest import Cluster
from tests.support.runs import REPOSITORY, TINY, Experiment, wait_until

STEPS = 600
WIDTH, LEFT, TOP, CHART = 760, 56, 46, 120
SETTINGS = ["cluster.nodes=3", "cluster.spare_nodes=1", "cluster.procs_per_node=1"]
SETTINGS += ["cluster.device=cpu", "cluster.threads_per_proc=1", "parallel.strategy=ddp"]
SETTINGS += [f"train.steps={STEPS}", "model.dim=64", "model.layers=2", "checkpoint.every_steps=100"]
SETTINGS += ["data.validation_fraction=0", "recovery.straggler_ratio=null"]
KILLS = {"worker_died": "worker killed", "node_lost": "node unplugged"}
KILLS["controller_lost"] = "controller killed"


def train_and_kill(folder):
    with tempfile.TemporaryDirectory(prefix="slurm-") as state:
        cluster = Cluster(Path(state) / "cluster")
        run = Experiment(folder, *SETTINGS, recipe=TINY, host=cluster.login)

        def status_at(step):
            wait_until(lambda: RunDir(run.dir).read_progress().step >= step)
            return run.status()

        try:
            cluster("up", 4)
            submitted = run.cli("submit", TINY, *run.overrides)
            assert submitted.returncode == 0, submitted.stderr
            cluster.kill(status_at(STEPS // 5)["workers"][1])
            cluster("kill", status_at(2 * STEPS // 5)["workers"][2]["host"])
            cluster.kill(status_at(7 * STEPS // 10)["controller"])
            run.wait_for("Finished", state="completed")
        finally:
            cluster("down")


def draw(rundir):
    analysis = RunAnalysis.of(rundir)
    analysis = replace(analysis, began=analysis.spans[0].generation.time)
    loss = read_series(rundir.tensorboard, ["train/loss"])["train/loss"]
    across = Scale(analysis.began, analysis.ended)
    points = list(zip(loss.times, loss.values, strict=True))
    starts = [span.generation.time for span in analysis.spans]
    lines = []
    for start, end in zip(starts, [*starts[1:], analysis.ended], strict=True):
        times, values = zip(*(point for point in points if start <= point[0] < end), strict=True)
        lines.append(Curve("loss", "first", downsample(times, values, 40)))
    charts = TEMPLATES.get_template("charts.svg.jinja").module
    parts = [charts.curves(Plot(lines, across, CHART))]
    parts.append('<text x="-8" y="-10" text-anchor="end">loss</text>')
    for fault, recovery in zip(analysis.faults, analysis.status.recoveries, strict=True):
        x, answer = across.percent(fault.time), f"{recovery.action}: {recovery.seconds:.1f} s"
        parts += [
            f'<line x1="{x}" x2="{x}" y1="-6" y2="{CHART + 10}" class="kill"/>',
            f'<text x="{x}" y="-26" text-anchor="middle" class="what">{KILLS[fault.cause]}</text>',
            f'<text x="{x}" y="-11" text-anchor="middle">{answer}</text>',
        ]
    lanes = Lanes(analysis)
    timeline = charts.timeline(analysis, lanes)
    parts.append(f'<g transform="translate(0 {CHART + 10})">{timeline}</g>')
    height = TOP + CHART + 18 + lanes.height + charts.axis_height
    style = ".kill { stroke: var(--fault); stroke-dasharray: 3 3 } svg .what { fill: var(--fault) }"
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}">'
        f"<style>{TEMPLATES.get_template('charts.css').render()}{style}</style>"
        '<rect width="100%" height="100%" rx="6" style="fill: var(--paper)"/>'
        f'<svg x="{LEFT}" y="{TOP}" width="{WIDTH - LEFT - 20}" overflow="visible">'
        f"{''.join(parts)}</svg></svg>\n"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="keep the run here; one that is there is drawn")
    with tempfile.TemporaryDirectory() as scratch:
        folder = (parser.parse_args().folder or Path(scratch)).absolute()
        if not (folder / "run").exists():
            train_and_kill(folder)
        (REPOSITORY / "docs/recovery.svg").write_text(draw(RunDir(folder / "run")))


if __name__ == "__main__":
    main()
