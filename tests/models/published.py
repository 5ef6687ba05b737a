"""Takes small Hugging Face models into a run and out again, without starting any worker."""

import json
from pathlib import Path

import pytest
import torch

from monarch_slurm import load_recipe
from monarch_slurm.checkpoint import storage
from monarch_slurm.checkpoint.catalog import Checkpoint
from monarch_slurm.checkpoint.manifest import Position
from monarch_slurm.checkpoint.staging import Stager
from monarch_slurm.launch.inputs import install_inputs
from monarch_slurm.launch.preflight import check_launch
from monarch_slurm.models.hf_export import export
from monarch_slurm.models.llama import Llama, load_pretrained

transformers = pytest.importorskip("transformers")

FINE_TUNE = Path(__file__).with_name("fine_tune.yaml")
TOKENS = torch.arange(128).view(2, 64)


def publish(folder, **fields):
    """Saves a small Llama as transformers does."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    sizes |= {"vocab_size": 300, "num_hidden_layers": 1, "initializer_range": 0.2}
    config = transformers.LlamaConfig.from_dict(sizes | fields)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def edit_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def launch_of(tmp_path, source, *settings):
    settings = [f"run.dir={tmp_path}/run", f"model.init_from={source}", *settings]
    return check_launch(load_recipe(FINE_TUNE, settings), 1)


def imported(stored):
    model = Llama(stored.recipe.model)
    load_pretrained(model, Path(stored.weights))
    return model


def theirs(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def saved_run(launch):
    """Makes the run directory, with the imported weights as its checkpoint. Returns that."""
    launch.rundir.create()
    install_inputs(Path(launch.scratch.name), launch.rundir, is_fresh=True)
    launch.stored.write(launch.rundir)
    checkpoint = Checkpoint.at(launch.rundir, 1, 1)
    weights = imported(launch.stored).named_parameters(remove_duplicate=False)
    stage = Stager({("model", name): weight.detach() for name, weight in weights})
    stage.copy_to(copies := stage.views_of(stage.own_buffer()), None)
    shard = storage.write_shard(stage.chunks, copies, checkpoint.partial, 0)
    storage.write_metadata(checkpoint, [shard], Position(step=1))
    checkpoint.publish()
    return checkpoint.path


def exported(launch):
    export(launch.rundir, saved_run(launch), out := launch.rundir.path.parent / "out", "fp32")
    return out
