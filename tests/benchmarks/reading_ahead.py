"""Steps a second with 20 ms of reading for each sample, against a run whose reading takes no time.

python -m tests.benchmarks.reading_ahead [--rounds N] [--workers N] [key=value ...]

The reading waits, as for a file system. With `task.busy=true` it computes, as in decoding a
picture, and then needs a free core for each reader.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import torch
from torch import nn

from monarch_slurm import Task
from tests.benchmarks.throughput import steps_per_second
from tests.support.runs import REPOSITORY, Experiment, workers_import_from

TARGET = 0.95
SETTINGS = "train.steps=60 train.global_batch=16 cluster.procs_per_node=1"
SETTINGS += " checkpoint.every_steps=null data.validation_fraction=0"
PICTURE = (3, 64, 64)


class Pictures:
    def __init__(self, seconds, is_busy):
        self.seconds, self.is_busy = seconds, is_busy

    def __len__(self):
        return 10_000

    def __getitem__(self, index):
        if self.is_busy:
            end = time.thread_time() + self.seconds
            while time.thread_time() < end:
                pass
        elif self.seconds:
            time.sleep(self.seconds)
        return torch.randn(PICTURE), index % 10


class SlowReading(Task):
    seconds = 0.0
    busy = False
    width = 48

    def model(self):
        layers = [nn.Conv2d(n, self.width, 3) for n in (PICTURE[0], self.width, self.width)]
        head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(self.width, 10)]
        return nn.Sequential(*(part for layer in layers for part in (layer, nn.ReLU())), *head)

    def dataset(self):
        return Pictures(self.seconds, self.busy)

    def loss(self, model, batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    settings = [f"run.task={__file__}:SlowReading", workers_import_from(REPOSITORY)]
    settings += [*SETTINGS.split(), *arguments.overrides]
    baseline, read_ahead = "no reading time", f"20 ms, {arguments.workers} workers"
    cases = {
        baseline: ["data.workers=0"],
        read_ahead: [f"data.workers={arguments.workers}", "task.seconds=0.02"],
        "20 ms, no workers": ["data.workers=0", "task.seconds=0.02"],
    }
    rates, losses = defaultdict(list), set()
    for _ in range(arguments.rounds):
        for name, own in cases.items():
            with tempfile.TemporaryDirectory() as folder:
                result = (run := Experiment(Path(folder), *settings)).run(*own)
                assert result.returncode == 0, result.stdout + result.stderr
                rates[name].append(steps_per_second(run))
                losses.add(tuple(run.losses()))
    assert len(losses) == 1, "The runs did not all have the same losses."
    medians = {name: statistics.median(rounds) for name, rounds in rates.items()}
    for name, median in medians.items():
        ratio, each = median / medians[baseline], ", ".join(f"{rate:.2f}" for rate in rates[name])
        print(f"{name:<20}{median:>8.2f} steps/s, {ratio:.3f} of the first ({each})")
    is_met = medians[read_ahead] >= TARGET * medians[baseline]
    print(f"Target with workers: at least {TARGET}. {'Met' if is_met else 'MISSED'}.")
    sys.exit(not is_met)


if __name__ == "__main__":
    main()
