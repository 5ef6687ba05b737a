"""Checkpoints on disk: writing, verifying, pruning, and loading without running their code."""

import errno
import os
import pickle
import shutil
import struct
import threading

import pytest
import torch
import torch.distributed.checkpoint as dcp
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from monarch_slurm.checkpoint import catalog, manifest, saver, storage
from monarch_slurm.checkpoint.catalog import Checkpoint
from monarch_slurm.checkpoint.manifest import Manifest, Position, find_damage
from monarch_slurm.checkpoint.saver import Saver
from monarch_slurm.checkpoint.staging import Stager
from monarch_slurm.errors import CheckpointError, NewerFormatError
from monarch_slurm.rundir import RunDir
from monarch_slurm.rundir.tfevents import EventWriter
from tests.support.runs import REPOSITORY, flip_a_byte


@pytest.fixture
def rundir(tmp_path):
    made = RunDir(tmp_path)
    made.create()
    return made


def commit(rundir, step, writing=None):
    checkpoint = Checkpoint.at(rundir, step, generation=1)
    writing = writing or Saver(
        Stager({("model", "w"): torch.ones(3)}), 0, torch.device("cpu")
    ).save(checkpoint.partial, Position(), b"", {})
    storage.write_metadata(checkpoint, [writing.result()], Position(step=step))
    checkpoint.publish()
    return checkpoint.path


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_training_may_go_on_once_the_copy_is_made(rundir, monkeypatch):
    may_write = threading.Event()
    monkeypatch.setattr(
        saver, "write_shard", lambda *args: may_write.wait() and storage.write_shard(*args)
    )
    state = {("model", "w"): torch.arange(5.0), ("model", "b"): torch.ones(3, dtype=torch.bfloat16)}
    own = Saver(Stager(state), 0, torch.device("cpu"))
    writing = own.save(Checkpoint.at(rundir, 1, generation=1).partial, Position(), b"", {})
    own.wait_for_copy()
    for tensor in state.values():
        tensor.zero_()
    assert catalog.list_checkpoints(rundir) == []
    may_write.set()
    storage.load(state, commit(rundir, 1, writing))
    assert [tensor.tolist() for tensor in state.values()] == [[0, 1, 2, 3, 4], [1, 1, 1]]


@pytest.mark.slow
def test_a_flip_of_any_byte_is_noticed(rundir):
    directory = commit(rundir, 1)
    original = Manifest.read(directory)

    def is_noticed():
        try:
            return find_damage(directory, Manifest.read(directory).files) is not None
        except CheckpointError:
            return True

    assert not is_noticed()
    for path in list(directory.iterdir()):
        content = path.read_bytes()
        for index in range(len(content)):
            path.write_bytes(content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :])
            assert is_noticed(), (path.name, index)
        path.write_bytes(content)
    assert Manifest.read(directory) == original


def test_a_newer_manifest_is_refused_and_not_taken_for_damage(rundir, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(manifest, "FORMAT", manifest.FORMAT + 1)
        directory = commit(rundir, 1)
    with pytest.raises(NewerFormatError):
        Manifest.read(directory)


def test_a_damaged_checkpoint_does_not_push_good_ones_out(rundir):
    for step in (10, 20, 90):
        commit(rundir, step)
    catalog.list_checkpoints(rundir)[-1].set_aside()
    commit(rundir, 30)
    catalog.prune(rundir, keep=2)
    assert sorted(path.name for path in rundir.checkpoints.iterdir()) == [
        "step-00000020-gen-1",
        "step-00000030-gen-1",
        "step-00000090-gen-1.damaged",
    ]


def test_event_files_hold_each_step_once_even_for_a_reader_that_purges_nothing(tmp_path):
    for generation, (resumed, last) in enumerate([(0, 25), (20, 28), (20, 22), (10, 15), (15, 30)]):
        curves = EventWriter(tmp_path, generation, resumed)
        for step in range(resumed + 1, last + 1):
            curves.add(step, {"generation": generation})
        curves._file.write(struct.pack("<Q", 99) + b"torn")
        curves.close()
    points = [
        (event.step, event.summary.value[0].simple_value)
        for path in sorted(tmp_path.iterdir())
        for event in LegacyEventFileLoader(str(path)).Load()
        if event.HasField("summary")
    ]
    assert points == list(enumerate([0] * 10 + [3] * 5 + [4] * 15, start=1))


class MakesFolder:
    """Its pickle makes a folder when it is loaded."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.fixture
def format_1(tmp_path):
    """A checkpoint of release 0.2.0. Only these are read by unpickling."""
    kept = REPOSITORY / "tests/formats/0.2.0/checkpoints/step-00000007-gen-1"
    return shutil.copytree(kept, tmp_path / kept.name)


@pytest.mark.parametrize("read", [storage.saved_shapes, lambda path: storage.load({}, path)])
def test_metadata_that_holds_code_is_refused_without_running_it(format_1, read):
    (format_1 / ".metadata").write_bytes(pickle.dumps(MakesFolder(made := format_1 / "made")))
    with pytest.raises(CheckpointError, match="mkdir, which could run code"):
        read(format_1)
    assert not made.exists()


def test_a_shard_that_holds_code_is_refused_without_running_it(format_1):
    saved = storage.CheckpointReader(format_1).tensors.values()
    first = next(tensor for tensor in saved if tensor.parts[0][1].record_start == 0)
    torch.save(MakesFolder(made := format_1 / "made"), format_1 / "__0_0.distcp")
    with pytest.raises(pickle.UnpicklingError, match="Weights only load failed"):
        storage.load({first.path: torch.empty(first.shape)}, format_1)
    assert not made.exists()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_format_1_loads_as_torch_reads_it(format_1):
    saved = storage.CheckpointReader(format_1).tensors
    ours, theirs = ({key: torch.zeros(t.shape) for key, t in saved.items()} for _ in range(2))
    storage.load({saved[key].path: tensor for key, tensor in ours.items()}, format_1)
    dcp.load(theirs, checkpoint_id=format_1, no_dist=True)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert any(tensor.any() for tensor in ours.values())


@pytest.mark.parametrize(
    ("harm", "problem"),
    [
        (flip_a_byte, "does not match its checksum"),
        (lambda path: os.truncate(path, 100), "has 100 bytes instead of"),
        (os.unlink, "cannot be read: No such file"),
        (lambda path: shutil.copy(path.parent.parent / "other" / path.name, path), "not match"),
    ],
)
def test_a_load_finds_damage_without_a_separate_verification(rundir, harm, problem):
    directory = commit(rundir, 1)
    other = Stager(state := {("model", "w"): torch.zeros(3)})
    storage.write_shard(other.chunks, [*state.values()], rundir.checkpoints / "other", 0)
    harm(directory / "__0_0.distcp")
    with pytest.raises(CheckpointError, match=rf"__0_0\.distcp .*{problem}"):
        storage.load(state, directory)
    assert not state["model", "w"].any()


def test_a_read_is_retried_after_a_stale_handle(rundir, monkeypatch):
    directory, real, errors = commit(rundir, 1), os.preadv, [errno.ESTALE, errno.EIO]

    def preadv(*arguments):
        if errors:
            raise OSError(errors.pop(), "a passing error")
        return real(*arguments)

    monkeypatch.setattr(os, "preadv", preadv)
    storage.load(state := {("model", "w"): torch.zeros(3)}, directory)
    assert state["model", "w"].all()
    assert not errors


def test_several_threads_write_one_file(rundir, monkeypatch):
    together, real = threading.Barrier(2, timeout=60), os.pwrite

    def pwrite(descriptor, content, start):
        if len(content) == 2**23:
            together.wait()
        return real(descriptor, content, start)

    monkeypatch.setattr(os, "pwrite", pwrite)
    stage = Stager(state := {("w",): torch.rand(2**22)})
    writing = Saver(stage, 0, torch.device("cpu")).save(
        Checkpoint.at(rundir, 1, 1).partial, Position(), b"", {}
    )
    storage.load(loaded := {("w",): torch.empty(2**22)}, commit(rundir, 1, writing))
    torch.testing.assert_close(loaded, state, rtol=0, atol=0)


def test_a_manifest_may_not_name_a_file_outside_its_folder(rundir):
    directory = commit(rundir, 1)
    Manifest(Position(), [manifest.FileRecord("../../recipe.json", 0, "")]).write(directory)
    with pytest.raises(CheckpointError, match="outside its folder"):
        Manifest.read(directory)
