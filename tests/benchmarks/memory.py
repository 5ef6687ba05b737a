"""`plan`'s estimate of a GPU's tensors, against torch's memory tracker on the real training step.

python -m tests.benchmarks.memory [--jobs N]
"""

import argparse
from concurrent.futures import ProcessPoolExecutor

from tests.planning.llama3 import load
from tests.planning.tracing import estimated_and_traced

NONE, SELECTIVE, FULL = (
    f"train.activation_checkpointing={mode}" for mode in ("none", "selective", "full")
)
ZERO_2 = "parallel.zero_stage=2"


def sizes(shard, tensor):
    return f"parallel.shard={shard} parallel.tensor={tensor}"


CASES = [
    ("llama3_8b", sizes(2, 1)),
    ("llama3_8b_16_nodes", sizes(2, 1)),
    ("llama3_70b", ""),
    ("llama3_8b", sizes(1, 1)),
    ("llama3_8b", f"{sizes(1, 1)} {FULL} train.global_batch=8"),
    ("llama3_8b", f"{sizes(8, 1)} {ZERO_2}"),
    ("llama3_8b", f"{sizes(8, 1)} {SELECTIVE}"),
    ("llama3_8b", f"{sizes(8, 1)} {FULL}"),
    ("llama3_8b", f"{sizes(8, 1)} {FULL} train.micro_batch=8"),
    ("llama3_8b", f"{sizes(8, 1)} data.mask_documents=true"),
    ("llama3_8b", f"{sizes(8, 1)} train.precision=fp32"),
    ("llama3_8b", f"{sizes(8, 1)} model.tie_embeddings=true model.seq_len=512"),
    ("llama3_8b", sizes(1, 8)),
    ("llama3_8b", f"{sizes(4, 2)} {SELECTIVE} {ZERO_2}"),
    ("llama3_70b", f"{sizes(128, 1)} {SELECTIVE}"),
    ("llama3_70b", f"{sizes(128, 1)} {ZERO_2}"),
    ("llama3_70b", f"{sizes(16, 8)} {NONE}"),
    ("llama3_70b", f"{sizes(2, 8)} train.global_batch=16"),
]


def row(case):
    name, overrides = case
    layout, estimate, traced = estimated_and_traced(load(name, overrides))
    mesh = f"{layout.replicate}x{layout.shard}x{layout.tensor}"
    shown = (word for word in overrides.split() if word.split("=")[0] not in sizes("", ""))
    figures = f"{estimate / 2**30:>9.1f}{traced / 2**30:>8.1f}{estimate / traced:>7.3f}"
    return f"{name:<20}{mesh:<9}{figures}  {' '.join(shown)}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=2)
    print(f"{'recipe':<20}{'layout':<9}{'estimate':>9}{'traced':>8}{'ratio':>7}  (GiB)", flush=True)
    with ProcessPoolExecutor(parser.parse_args().jobs) as pool:
        for line in pool.map(row, CASES):
            print(line, flush=True)
