"""The rate of `data prepare` against the bare tokenizer, and its memory at ten times the input.

python -m tests.benchmarks.preparing [--megabytes N] [--rounds N] [--tokenizer NAME] [--text FILE]

Ours is the whole command, from its start to its exit. The bare tokenizer is `encode_batch` alone on
the same cores, on documents that are already in memory, with its results thrown away.
"""

import argparse
import gzip
import itertools
import os
import pydoc_data.topics
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from monarch_slurm.data.token_files import PreparedManifest
from monarch_slurm.data.tokenizer import find_tokenizer
from tests.data.inputs import PUBLISHED, json_lines

DOCUMENT_CHARACTERS = 4000
BATCH = 1000


def documents_of(text, megabytes):
    starts = itertools.count(0, DOCUMENT_CHARACTERS)
    places = (start % max(len(text) - DOCUMENT_CHARACTERS, 1) for start in starts)
    count = max(int(megabytes * 1e6 / DOCUMENT_CHARACTERS), 10)
    return [text[place : place + DOCUMENT_CHARACTERS] for place in itertools.islice(places, count)]


def bare_seconds(engine, documents):
    start = time.perf_counter()
    for first in range(0, len(documents), BATCH):
        engine.encode_batch(documents[first : first + BATCH])
    return time.perf_counter() - start


def memory_of(process):
    """Of it and its workers. Pages that they share count once."""
    try:
        return sum(each.memory_full_info().pss for each in [process, *process.children()])
    except psutil.Error:
        return 0


def prepare(path, tokenizer, *, watch=False):
    """Seconds, tokens, and with `watch` the peak memory. Watching takes time from the command."""
    out = path.with_name("out")
    command = [sys.executable, "-m", "monarch_slurm", "data", "prepare", path]
    command += ["--out", out, "--tokenizer", tokenizer]
    start, peak = time.perf_counter(), 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        while watch and process.poll() is None:
            peak = max(peak, memory_of(process))
            time.sleep(0.1)
        errors = process.communicate()[1]
    seconds = time.perf_counter() - start
    assert process.returncode == 0, errors.decode()
    tokens = PreparedManifest.read(out).tokens
    shutil.rmtree(out)
    return seconds, tokens, peak


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    cores = len(os.sched_getaffinity(0))
    parser.add_argument("--megabytes", type=float, default=25 * cores, help="default: 25 a core")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokenizer", default=PUBLISHED)
    parser.add_argument("--text", type=Path, help="is repeated; by default Python's own manual")
    arguments = parser.parse_args()
    manual = "\n".join(pydoc_data.topics.topics.values())
    documents = documents_of(
        arguments.text.read_text() if arguments.text else manual, arguments.megabytes
    )
    tokenizer = find_tokenizer("--tokenizer", arguments.tokenizer)
    with tempfile.TemporaryDirectory() as scratch:
        saved, records = Path(scratch, "tokenizer"), Path(scratch, "records.jsonl")
        tokenizer.save(saved)
        records.write_bytes(json_lines(documents))
        bare, ours = [], []
        for _ in range(arguments.rounds):
            bare.append(bare_seconds(tokenizer.engine, documents))
            seconds, tokens, _ = prepare(records, saved)
            ours.append(seconds)
        ratios = [theirs / own for theirs, own in zip(bare, ours, strict=True)]
        print(f"{arguments.megabytes:g} MB, {tokens:,} tokens, {cores} cores")
        print(f"bare tokenizer  {tokens / statistics.median(bare):12,.0f} tokens/s")
        print(f"data prepare    {tokens / statistics.median(ours):12,.0f} tokens/s")
        each = ", ".join(f"{ratio:.2f}" for ratio in ratios)
        print(f"ratio           {statistics.median(ratios):12.2f} (rounds: {each})")
        tenth = documents[: len(documents) // 10]
        inputs = {"a.jsonl.gz": gzip.compress(json_lines(tenth)), "a.txt": "".join(tenth).encode()}
        for name, content in inputs.items():
            path, peaks = Path(scratch, name), []
            for times in (1, 10):
                path.write_bytes(content * times)
                peaks.append(prepare(path, saved, watch=True)[2] / 2**20)
            print(f"peak memory, {name}: {peaks[0]:.0f} MiB at 1x, {peaks[1]:.0f} MiB at 10x")


if __name__ == "__main__":
    main()
