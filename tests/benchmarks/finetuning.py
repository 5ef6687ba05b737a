"""Trained tokens a second against TRL's SFTTrainer, both packing, and the size of LoRA checkpoints.

python -m tests.benchmarks.finetuning [--gpu] [--rounds N] [--python PYTHON] [key=value ...]

Both sides train the same model on the same conversations, in one process with the same threads or
on one GPU, with the same precision and recomputation. A token counts if it is in the loss. The
model is a random Qwen3 and the chat data is generated, unless `model.init_from` and `data.files`
are given. The peer needs trl in PYTHON.
"""

import argparse
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

from monarch_slurm.checkpoint.manifest import Manifest
from tests.support.hf_models import save_model
from tests.support.reference import read_run
from tests.support.runs import REPOSITORY, Experiment

WARM_UP_STEPS = 4
RECIPE = """
data: {format: chat, pack: true, validation_fraction: 0}
optimizer: {lr: 1e-4, schedule: constant, warmup_steps: 0, weight_decay: 0}
cluster: {procs_per_node: 1}
"""
ON_CPU = "cluster.device=cpu train.precision=fp32 model.seq_len=512 train.global_batch=2"
ON_CPU += " train.steps=16"
ON_GPU = "cluster.device=gpu train.precision=bf16 model.seq_len=2048 train.global_batch=4"
ON_GPU += " train.steps=44"
CPU_MODEL = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 4}
CPU_MODEL |= {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 64}
CPU_MODEL |= {"vocab_size": 16384}
GPU_MODEL = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28}  # Qwen3 0.6B
GPU_MODEL |= {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
GPU_MODEL |= {"vocab_size": 151936}
MODES = {"full": [], "LoRA": ["lora.rank=16"]}


def write_conversations(path, count, longest):
    """Conversations of many lengths, with replies that are about twice as long as the questions."""
    generator = random.Random(0)

    def turn(role, letters):
        return {"role": role, "content": "".join(generator.choices("abcdefgh ijklmn", k=letters))}

    with path.open("w") as file:
        for _ in range(count):
            letters = min(int(generator.lognormvariate(0, 0.7) * longest / 5), longest - 40) // 3
            messages = [turn("user", letters + 1), turn("assistant", 2 * letters + 1)]
            file.write(json.dumps({"messages": messages}) + "\n")
    return path


def ours(experiment):
    """The rate by the controller's clock, the first loss, and the checkpoint's size in bytes."""
    result = experiment.run()
    assert result.returncode == 0, result.stdout + result.stderr
    recipe, samples = read_run(experiment.dir)
    points, batch = experiment.points("train/loss"), recipe.train.global_batch
    # Steps are reported in batches; the last of a batch has just been done.
    pairs = itertools.pairwise(points[WARM_UP_STEPS - 1 :])
    first, last = next(a for a, b in pairs if b.wall_time - a.wall_time > 0.05), points[-1]
    tokens = samples.training(range(first.step * batch, last.step * batch)).counted.sum()
    size = sum(file.bytes for file in Manifest.read(experiment.checkpoint()).files)
    return tokens / (last.wall_time - first.wall_time), experiment.losses()[0], size


def conversations_of(directory):
    """The conversations that the run trained on, unpacked, with labels on the tokens that count."""
    recipe, samples = read_run(directory)
    batch = samples.training(range(recipe.train.global_batch * recipe.train.steps))
    for tokens, counted, documents in zip(
        batch.tokens, batch.counted, batch.documents, strict=True
    ):
        labels = np.concatenate([[-100], np.where(counted, tokens[1:], -100)])
        for document in np.unique(documents):
            places = np.flatnonzero(documents == document)
            if counted[places].any():  # or else it is padding
                # The last token of a sample is only a target, and so has no document.
                end = places[-1] + 1 + counted[places[-1]]
                ids, own = tokens[places[0] : end], labels[places[0] + 1 : end]
                yield {"input_ids": ids.tolist(), "labels": [-100, *own.tolist()]}


def theirs(python, experiment, attention):
    recipe, _ = read_run(experiment.dir)
    stored = json.loads((experiment.dir / "recipe.json").read_text())
    job = {"recipe": stored["recipe"], "weights": stored["weights"], "attention": attention}
    job |= {"conversations": list(conversations_of(experiment.dir)), "warm_up": WARM_UP_STEPS}
    (path := experiment.folder / "trl.json").write_text(json.dumps(job))
    env = os.environ | {"OMP_NUM_THREADS": str(recipe.cluster.threads_per_proc)}
    command = [python, str(REPOSITORY / "tests/benchmarks/peer_trl.py"), str(path)]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(path.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true", help="a model of 0.6B, on one GPU")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--python", default=sys.executable, help="for TRL")
    parser.add_argument("--attention", default="sdpa", help="TRL's attn_implementation")
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    given = {override.partition("=")[0] for override in arguments.overrides}
    threads = f"cluster.threads_per_proc={len(os.sched_getaffinity(0))}"
    settings = [*(ON_GPU if arguments.gpu else ON_CPU).split(), threads]
    rates, sizes = defaultdict(list), {}
    with tempfile.TemporaryDirectory() as name:
        (recipe := Path(name, "recipe.yaml")).write_text(RECIPE)
        if "model.init_from" not in given:
            fields = GPU_MODEL if arguments.gpu else CPU_MODEL
            fields |= {"initializer_range": 0.02, "max_position_embeddings": 4096}
            model = save_model(Path(name, "model"), "qwen3", chat=True, **fields)
            settings.append(f"model.init_from={model}")
        if "data.files" not in given:
            data = write_conversations(
                Path(name, "chat.jsonl"), 2000, 2048 if arguments.gpu else 512
            )
            settings.append(f"data.files={data}")
        for _, (mode, keys) in itertools.product(range(arguments.rounds), MODES.items()):
            overrides = [o for o in arguments.overrides if keys or not o.startswith("lora.")]
            with tempfile.TemporaryDirectory(dir=name) as folder:
                experiment = Experiment(Path(folder), *settings, *keys, *overrides, recipe=recipe)
                rate, loss, sizes[mode] = ours(experiment)
                their_rate, their_loss = theirs(arguments.python, experiment, arguments.attention)
            rates[mode].append((rate, their_rate))
            print(f"{mode}: the first batch has a loss of {loss:.3f}, and TRL's {their_loss:.3f}")
    for mode, rounds in rates.items():
        rate, their_rate = map(statistics.median, zip(*rounds, strict=True))
        each = ", ".join(f"{a / b:.2f}" for a, b in rounds)
        print(
            f"{mode:<5}{rate:>10,.0f} trained tokens/s, and TRL {their_rate:,.0f}: "
            f"{rate / their_rate:.3f} of TRL ({each})"
        )
    print(
        f"A LoRA checkpoint has {sizes['LoRA'] / 2**20:,.1f} MiB, and a full one "
        f"{sizes['full'] / 2**20:,.1f} MiB: {sizes['LoRA'] / sizes['full']:.1%}"
    )


if __name__ == "__main__":
    main()
