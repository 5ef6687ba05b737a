"""Whatever our parsers are given, they give a sound result or their own error.

FUZZ_EXAMPLES=5000 makes the search longer.
"""

import contextlib
import json
import os
import socket
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from monarch_slurm import InputError, load_recipe
from monarch_slurm.actor.transport import messages
from monarch_slurm.actor.transport.pipe import Pipe
from monarch_slurm.actor.transport.store import Signer
from monarch_slurm.checkpoint.manifest import NAME, FileRecord, Manifest, Position
from monarch_slurm.errors import CheckpointError, NewerFormatError
from monarch_slurm.recipe.keys import KEYS
from monarch_slurm.recipe.time_limit import parse_time_limit
from monarch_slurm.run.state import RunState
from monarch_slurm.rundir import RunDir, journal
from tests.support.runs import TINY

pytestmark = pytest.mark.slow

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 30))
quickly = settings(max_examples=EXAMPLES)

JOURNAL = (Path(__file__).parent / "rundir/journal-format-1.jsonl").read_bytes()
PIECES = [
    *"[]{}:,-#&*!|>'\"\\~$%?=.\t\n\r\0 ",
    "${",
    "null",
    "auto",
    "1e9",
    "-1",
    "nan",
    "&a ",
    "*a",
]
PIECES += ["!!binary ", "${run.name}", "${phases}", "${oc.env:", "~nobody", "\ufeff", "9" * 5000]
TEXT = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=5).map("".join)
NAMES = [*KEYS, "phases.3", "phases.3.global_batch", "phases.3.mixture.a", "data.mixture.a"]
NAMES += ["env.A", "slurm.extra.mem", "base", "train"]
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=3,
)


@st.composite
def damaged(draw, content):
    """With up to three stretches replaced, removed or added."""
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(content)))
        patch = draw(st.binary(max_size=3) | TEXT.map(str.encode))
        content = content[:start] + patch + content[start + draw(st.integers(0, 8)) :]
    return content


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzzing")


def load_or_refuse(path, *overrides):
    try:
        recipe = load_recipe(path, overrides)
    except InputError as error:
        assert str(path) in str(error) or "override" in str(error)
    else:
        assert load_recipe(recipe) == recipe


@quickly
@given(damaged(TINY.read_bytes() + b"phases: {3: {mixture: {a: 1}, skip_samples: 2}}\n"))
def test_a_damaged_recipe_loads_or_is_refused_by_place(folder, content):
    (path := folder / "recipe.yaml").write_bytes(content)
    load_or_refuse(path)


@quickly
@given(st.sampled_from(NAMES), TEXT, st.booleans())
def test_any_value_of_any_key_loads_or_is_refused_by_place(folder, name, value, is_override):
    (path := folder / "recipe.yaml").write_text("run: {}" if is_override else f"{name}: {value}")
    load_or_refuse(path, *[f"{name}={value}"] * is_override)


@quickly
@given(st.text("0123456789:- ", max_size=12) | TEXT)
def test_a_time_is_positive_unlimited_or_refused(text):
    with contextlib.suppress(InputError):
        assert parse_time_limit(text) is None or parse_time_limit(text) > 0


@quickly
@given(st.integers(1, 10**8))
def test_each_spelling_of_a_time_gives_its_seconds(total):
    minutes, seconds = divmod(total, 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    spellings = [f"{minutes}:{seconds}", f"{hours}:{minute:02}:{seconds:02}"]
    spellings.append(f"{days}-{hour:02}:{minute:02}:{seconds:02}")
    assert {*map(parse_time_limit, spellings)} == {total}


def journal_of(folder, content):
    rundir = RunDir(folder / "run")
    rundir.journal.mkdir(parents=True, exist_ok=True)
    (rundir.journal / "000001.jsonl").write_bytes(content)
    return rundir


@quickly
@given(st.integers(0, len(JOURNAL)))
def test_a_journal_cut_anywhere_keeps_its_whole_lines(folder, length):
    whole = journal.read(journal_of(folder, JOURNAL)).entries
    lines = max(JOURNAL[:length].count(b"\n") - 1, 0)
    assert journal.read(journal_of(folder, JOURNAL[:length])).entries == whole[:lines]


@quickly
@given(damaged(JOURNAL))
def test_damage_to_a_journal_costs_only_the_lines_that_it_touches(folder, content):
    intact = {*content.split(b"\n")[1:-1]} & {*JOURNAL.split(b"\n")[1:-1]}
    with contextlib.suppress(NewerFormatError):
        assert len(RunState.read(journal_of(folder, content)).record.entries) >= len(intact)


@quickly
@given(st.data(), JSON)
def test_a_journal_with_any_value_in_any_field_can_be_read(folder, data, value):
    lines = [json.loads(line) for line in JOURNAL.splitlines()]
    line = data.draw(st.sampled_from(lines))
    line[data.draw(st.sampled_from(sorted(line)))] = value
    content = "".join(f"{json.dumps(each)}\n" for each in lines).encode()
    with contextlib.suppress(NewerFormatError):
        assert len(RunState.read(journal_of(folder, content)).record.entries) >= len(lines) - 2


@quickly
@given(st.data())
def test_a_damaged_manifest_is_never_taken_for_another(folder, data):
    position = Position(step=7, samples=90, loss=1.5, mixture_starts=((3, 20),))
    (manifest := Manifest(position, [FileRecord("a", 3, "ff")])).write(folder)
    assert Manifest.read(folder) == manifest
    content = damaged((folder / NAME).read_bytes()) | JSON.map(json.dumps).map(str.encode)
    (folder / NAME).write_bytes(data.draw(content))
    with contextlib.suppress(CheckpointError):
        assert Manifest.read(folder) == manifest


@quickly
@given(st.data(), st.binary(min_size=1))
def test_a_damaged_frame_is_dropped_and_the_genuine_one_still_passes(data, body):
    [frame], receiver = Signer(b"key", 0).seal(1, body), Signer(b"key", 1)
    assert receiver.open(data.draw(damaged(frame).filter(frame.__ne__))) is None
    assert receiver.open(frame) == (0, body)


@quickly
@given(st.lists(st.builds(messages.HostLost), max_size=5), st.integers(1, 40))
def test_messages_arrive_whole_however_the_stream_is_cut(sent, size):
    ours, wire = socket.socketpair()
    with ours, wire:
        for message in sent:
            Pipe(ours).send(message)
        ours.shutdown(socket.SHUT_WR)
        pipe, received = Pipe(ours), []
        while piece := wire.recv(size):
            wire.sendall(piece)
            received += pipe.receive()
    assert received == sent
