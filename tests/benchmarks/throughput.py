"""Steps a second, against the same model, data and optimizer in a plain torchrun FSDP2 loop.

python -m tests.benchmarks.throughput [--rounds N] [key=value ...]
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from tests.support.runs import REPOSITORY, TINY, Experiment


def ours(experiment):
    """By the clock of the controller, so that all its work and all waiting for it is counted."""
    result = experiment.run()
    assert result.returncode == 0, result.stdout + result.stderr
    points = EventAccumulator(str(experiment.dir / "tensorboard")).Reload().Tensors("train/loss")
    # Steps are reported in batches; the last of a batch has just been done.
    first = next(a for a, b in itertools.pairwise(points[20:]) if b.wall_time - a.wall_time > 0.05)
    last = points[-1]
    return (last.step - first.step) / (last.wall_time - first.wall_time), experiment.losses()[-1]


def plain(experiment):
    workers = experiment.events("GenerationStarted")[0]["shard"]
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={workers}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += ["-m", "tests.benchmarks.plain_fsdp", str(experiment.dir)]
    output = subprocess.run(command, cwd=REPOSITORY, check=True, capture_output=True, text=True)
    return json.loads(output.stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    settings = ["train.steps=150", "checkpoint.every_steps=null", "data.validation_fraction=0"]
    settings += ["cluster.threads_per_proc=1", *arguments.overrides]
    ratios = []
    for _ in range(arguments.rounds):
        with tempfile.TemporaryDirectory() as folder:
            experiment = Experiment(Path(folder), *settings, recipe=TINY)
            (our_rate, our_loss), (plain_rate, plain_loss) = ours(experiment), plain(experiment)
        assert abs(our_loss - plain_loss) < 0.02, "the two did not train the same thing"
        ratios.append(our_rate / plain_rate)
        print(f"monarch-slurm {our_rate:.2f} steps/s, torchrun {plain_rate:.2f}: {ratios[-1]:.3f}")
    print(f"median ratio {statistics.median(ratios):.3f} (target: at least 0.98)")


if __name__ == "__main__":
    main()
