"""What `Checkpointer` answers the controller, for the trainer and for a script alike."""

import pickle
from queue import SimpleQueue

import torch

from monarch_slurm.checkpoint import storage
from monarch_slurm.checkpoint.catalog import Checkpoint
from monarch_slurm.checkpoint.manifest import Position
from monarch_slurm.checkpoint.script_state import ScriptState
from monarch_slurm.recipe.parallel_dims import ParallelDims
from monarch_slurm.worker.checkpointer import Checkpointer
from monarch_slurm.worker.protocol import SaveFailed


class QueuePort(SimpleQueue):
    send = SimpleQueue.put


def new_worker():
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.AdamW(model.parameters())
    script = ScriptState({"model": model, "optimizer": optimizer})
    return model, optimizer, script, Checkpointer(ParallelDims(1, 1), 0, QueuePort())


def save(script, worker, directory):
    worker.save(reply := QueuePort(), directory, script.capture(), Position(step=1), checksums={})
    return reply.get(timeout=60)


def test_a_state_that_grows_between_two_saves_is_saved_whole(tmp_path):
    model, optimizer, script, worker = new_worker()
    save(script, worker, tmp_path / "before the optimizer has state")
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    checkpoint = Checkpoint(1, 1, tmp_path / "after")
    written = save(script, worker, checkpoint.partial)
    storage.write_metadata(checkpoint, [pickle.loads(written.shard)], written.position)
    _, restored, script, successor = new_worker()
    script.restore(successor.open(checkpoint.partial))
    torch.testing.assert_close(
        restored.state_dict()["state"], optimizer.state_dict()["state"], rtol=0, atol=0
    )


def test_a_file_that_cannot_be_written_is_a_result_that_names_the_rank(tmp_path):
    result = save(*new_worker()[2:], tmp_path / "absent/checkpoint")
    assert isinstance(result, SaveFailed)
    assert result.reason.startswith("rank 0: [Errno 2]")
