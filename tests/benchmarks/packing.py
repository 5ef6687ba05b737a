"""`data.pack` against TRL's best-fit packing: the samples that each needs, and its seconds.

python -m tests.benchmarks.packing [--conversations N] [--many N]

The lengths are drawn from a log-normal distribution. `--many` is for ours alone.
"""

import argparse
import resource
import time

import numpy as np

from monarch_slurm.data.packing import packing_table


def lengths_of(count, seq_len):
    drawn = np.random.default_rng(0).lognormal(6, 0.8, count)
    return drawn.clip(2, seq_len).astype(np.min_scalar_type(seq_len + 1))


def ours(lengths, seq_len):
    began = time.perf_counter()
    _, samples = packing_table(lengths, seq_len + 1)
    return samples, time.perf_counter() - began


def trl(lengths, seq_len):
    import datasets
    import pyarrow
    from trl.data_utils import pack_dataset

    datasets.disable_progress_bars()
    ends = np.concatenate([[0], lengths.cumsum(dtype=np.int64)])
    ids = pyarrow.ListArray.from_arrays(ends.astype(np.int32), np.zeros(ends[-1], np.int8))
    dataset = datasets.Dataset(pyarrow.table({"input_ids": ids}))
    began = time.perf_counter()
    return len(pack_dataset(dataset, seq_len, "bfd")), time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--conversations", type=int, default=100_000)
    parser.add_argument("--many", type=int, default=30_000_000)
    arguments = parser.parse_args()
    samples, seconds = ours(lengths_of(arguments.many, 8192), 8192)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{arguments.many:,} conversations: {samples:,} samples, {seconds:.1f} s, {peak:.2f} GiB")
    for seq_len in (512, 2048, 8192):
        lengths = lengths_of(arguments.conversations, seq_len)
        (samples, seconds), (theirs, their_seconds) = ours(lengths, seq_len), trl(lengths, seq_len)
        print(
            f"seq_len {seq_len}: {samples:,} samples, {samples / theirs:.4f} of TRL's, "
            f"in {seconds / their_seconds:.2f} of its time"
        )


if __name__ == "__main__":
    main()
