"""Trains a tiny model of every causal-LM type of transformers, and compares with transformers.

    python -m tests.models.sweep RESULTS.jsonl [TYPE...]

Without types, it runs those that the file lacks, so it goes on where it stopped. Each model is
launched, loaded, trained for a step under FSDP with recomputation on one CPU worker, and exported.
Making a multimodal Gemma 3n needs timm.

    right     The weights, losses, gradients and export are those of plain transformers.
    refused   The launch raises an InputError.
    unusable  transformers itself cannot train the tiny model on tokens. The launch must refuse it.
    wrong, crashed, unmade   These are faults. The last asks for an entry in `sweep_configs.py`.
"""

import argparse
import contextlib
import gc
import json
import multiprocessing
import os
import random
import resource
import sys
import tempfile
import time
import traceback
from collections import defaultdict
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from monarch_slurm import compat, load_recipe
from monarch_slurm.checkpoint.staging import local_shard
from monarch_slurm.errors import InputError
from monarch_slurm.launch.preflight import check_launch
from monarch_slurm.models.causal_lm import CausalLMTask
from monarch_slurm.models.hf_export import export
from monarch_slurm.models.loss import IGNORED
from monarch_slurm.parallel.mesh import WorkerMesh
from monarch_slurm.recipe.parallel_dims import ParallelDims
from monarch_slurm.run.stored_recipe import StoredRecipe
from monarch_slurm.train.step import build_engine
from tests.models.hf_workers import save
from tests.models.sweep_configs import tiny_model
from tests.support.hf_models import chat_tokenizer
from tests.support.hf_reference import load_plainly

FAULTS = ("wrong", "crashed", "unmade")
MEMORY_BYTES, CPU_SECONDS, WALL_SECONDS = 4 * 2**30, 60, 600

RECIPE = {
    # In rows this short, documents that run apart share one pass, and so one router's loss.
    "model": {"name": "transformers", "seq_len": 60},
    "data": {"format": "chat", "pack": True},
    "train": {"steps": 1, "global_batch": 2, "micro_batch": 2, "sample_tokens": 1}
    | {"activation_checkpointing": "full"},
    "optimizer": {"lr": 3e-3, "warmup_steps": 0},
    "cluster": {"device": "cpu", "procs_per_node": 1, "threads_per_proc": 1},
}
CONVERSATIONS = {"files": (39, 22, 31, 24), "validation_files": (61, 37)}
"""Their lengths in tokens. The first four are packed into two rows, and the others are not."""
_TEMPLATE_TOKENS = 19


class WrongError(Exception):
    """Our result is not that of transformers."""


def write_inputs(home):
    """Write the recipe, the data and the tokenizer that all types share."""
    chat_tokenizer().save_pretrained(home / "tokenizer")
    data, draw = RECIPE["data"] | {"tokenizer": str(home / "tokenizer")}, random.Random(0)
    for key, lengths in CONVERSATIONS.items():
        data[key] = [str(home / f"{key}.jsonl")]
        with open(data[key][0], "w") as file:
            for length in lengths:
                text = "".join(draw.choices("abcdefghijklmnop", k=length - _TEMPLATE_TOKENS))
                turns = {"user": text[:1], "assistant": text[1:]}
                messages = [{"role": role, "content": said} for role, said in turns.items()]
                print(json.dumps({"messages": messages}), file=file)
    (home / "recipe.yaml").write_text(json.dumps(RECIPE | {"data": data}))


def documents_of(batch):
    """The tokens and the targets of each document of a batch, without the padding."""
    tokens, targets, padding = (batch[name].flatten() for name in ("tokens", "targets", "padding"))
    bounds = range(0, len(tokens) + 1, batch["tokens"].shape[1])
    bounds = list(batch["documents"].bounds if batch["documents"] else bounds)[1:-1]
    parts = zip(*(part.tensor_split(bounds) for part in (tokens, targets, ~padding)), strict=True)
    return [(own[is_real], wanted[is_real]) for own, wanted, is_real in parts if is_real.any()]


def plain_loss(model, documents):
    """The mean cross-entropy, with each document run alone."""
    logits = [model(input_ids=own[None], use_cache=False).logits[0] for own, _ in documents]
    targets = torch.cat([targets for _, targets in documents])
    return functional.cross_entropy(torch.cat(logits), targets, ignore_index=IGNORED)


def plain_router_term(model, documents):
    """What the model adds to its own loss when it is asked for its routers' results."""
    if not hasattr(model.config.get_text_config(), "output_router_logits"):
        return 0
    tokens = pad_sequence([own for own, _ in documents], batch_first=True)
    mask = pad_sequence([torch.ones_like(own) for own, _ in documents], batch_first=True)
    inputs = {"input_ids": tokens, "labels": tokens, "attention_mask": mask, "use_cache": False}
    output = model(**inputs, output_router_logits=True)
    if not isinstance(getattr(output, "aux_loss", None), torch.Tensor):
        return 0
    return output.loss - model(**inputs, output_router_logits=False).loss


def local(tensor):
    return local_shard(tensor)[0].detach()


def paired_weights(ours, theirs):
    """Pair the weights by their values, as a multimodal model has other names for them."""
    by_values = {local(weight).numpy().tobytes(): weight for weight in theirs.parameters()}
    pairs = {}
    for name, weight in ours.named_parameters():
        if (other := by_values.get(local(weight).numpy().tobytes())) is None:
            raise WrongError(f"{name} has values that transformers does not load")
        pairs[name] = weight, other
    return pairs


def require_same_loss(what, found, expected):
    if not abs(found - expected) <= 1e-5 * expected:
        raise WrongError(f"{what}: the loss is {found:.6f}, and not {expected:.6f}")


def compare_gradients(what, engine, theirs, batch):
    engine.grad_sync.zero_grad()
    theirs.zero_grad()
    pairs, documents = paired_weights(engine.model, theirs), documents_of(batch)
    expected = plain_loss(theirs, documents)
    (expected + plain_router_term(theirs, documents)).backward()
    found = engine.task.loss(engine.model, batch)["loss"]
    found.backward()
    require_same_loss(what, found.item(), expected.item())
    sizes = {n: p.grad.norm() for n, p in theirs.named_parameters() if p.grad is not None}
    paired = {id(other) for _, other in pairs.values()}
    for name, size in sizes.items():
        if size and id(theirs.get_parameter(name)) not in paired:
            raise WrongError(f"{what}: {name} is not trained")
    noise = 1e-6 * max(sizes.values())
    for name, pair in pairs.items():
        own, other = (0 * local(p) if p.grad is None else local(p.grad) for p in pair)
        if not (error := (own - other).norm()) <= 1e-3 * other.norm() + noise:
            raise WrongError(f"{what}: the gradient of {name} is off by {error / other.norm():.2g}")


@contextlib.contextmanager
def mesh_of_one():
    """A run with one worker would not use FSDP, so this mesh is made by hand."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        shards = DeviceMesh.from_group(dist.group.WORLD, "cpu", mesh_dim_names=("shard",))
        yield WorkerMesh(ParallelDims(1, 1, 1), 0, torch.device("cpu"), shards)
    finally:
        dist.destroy_process_group()
        compat.clear_sharding_caches()


def train_and_compare(rundir, theirs, mesh):
    stored = StoredRecipe.read(rundir)
    engine = build_engine(stored.recipe, CausalLMTask.of(stored, mesh.device), mesh)
    engine.initialize()
    packed, unpacked = engine.loader.training([0, 1]), engine.loader.validation([0, 1])
    assert len(documents_of(packed)) == 4 and not unpacked["documents"]
    compare_gradients("unpacked", engine, theirs, unpacked)
    compare_gradients("packed", engine, theirs, packed)
    engine.grad_sync.zero_grad()
    engine.step(1, engine.read(1))
    trained = engine.validate()[0]["loss"]
    export(rundir, save(engine, rundir, 1), rundir.path / "export", "fp32")
    exported = load_plainly(rundir.path / "export")
    paired_weights(engine.model, exported)
    with torch.no_grad():
        require_same_loss("export", plain_loss(exported, documents_of(unpacked)).item(), trained)


def mend_loading(loaded, made):
    """Undo two faults of `from_pretrained`, which the trainer does not share."""
    if type(loaded) is type(made):
        for name, weight in made.named_parameters():  # It unfreezes a table of sines.
            loaded.get_parameter(name).requires_grad_(weight.requires_grad)
    elif made.config.model_type == "emu3":  # It finds none of the language model's weights.
        loaded.model.load_state_dict(made.model.text_model.state_dict())
        loaded.lm_head.load_state_dict(made.lm_head.state_dict())


def try_type(model_type, home):
    """The outcome for one type, and its details."""
    folder = Path(tempfile.mkdtemp(dir=home))
    try:
        (made := tiny_model(model_type)).save_pretrained(folder / "model")
    except Exception:
        return "unmade", last_error()
    try:
        theirs, tokens = load_plainly(folder / "model").train(), torch.arange(10, 50)
        mend_loading(theirs, made)
        plain_loss(theirs, [(tokens, tokens)]).backward()
        their_error = None
    except Exception:
        their_error = last_error()
    settings = [f"model.init_from={folder}/model", f"run.dir={folder}/run"]
    try:
        launch = check_launch(load_recipe(home / "recipe.yaml", settings), 1)
    except InputError as error:
        refusal = str(error).replace(f"{folder}/model", "MODEL")
        return ("unusable", f"{refusal}\n{their_error}") if their_error else ("refused", refusal)
    if their_error:
        return "wrong", f"It is accepted, although transformers fails: {their_error}"
    launch.claim()
    try:
        with mesh_of_one() as mesh:
            train_and_compare(launch.rundir, theirs, mesh)
    except WrongError as error:
        return "wrong", f"{error}\n{launch.stored.recipe.model.forward_options}"
    return "right", launch.stored.recipe.model.forward_options


def last_error():
    return traceback.format_exc(limit=-4)


def try_in_child(model_type, home):
    """Try a type in a fork, within limits, so that no type disturbs another."""
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def child():
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
        resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
        try:
            result = try_type(model_type, home)
        except Exception:
            result = "crashed", last_error()
        sender.send((*result, round(time.process_time(), 1)))

    (process := multiprocessing.get_context("fork").Process(target=child)).start()
    sender.close()
    try:
        result = receiver.recv() if receiver.poll(WALL_SECONDS) else ("crashed", "It hangs.", None)
    except EOFError:
        result = "crashed", "Its process died, or was over the limits.", None
    finally:
        process.kill()
        process.join()
    return dict(zip(("outcome", "details", "cpu_seconds"), result, strict=True))


def read_results(path):
    """The newest result of each type, under the installed transformers."""
    results = map(json.loads, path.read_text().splitlines() if path.exists() else [])
    return {r["type"]: r for r in results if r["transformers"] == transformers.__version__}


def sweep(path, types, home):
    write_inputs(home)
    try_type("mixtral", home)  # so that the forks need not import what is imported lazily
    gc.freeze()
    for model_type in types:
        result = {"type": model_type, "transformers": transformers.__version__}
        result |= try_in_child(model_type, home)
        with path.open("a") as file:
            print(json.dumps(result), file=file)
        print(model_type, result["outcome"], flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("results", type=Path)
    parser.add_argument("types", nargs="*")
    args, known = parser.parse_args(), MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    if unknown := [name for name in args.types if name not in known]:
        parser.error(f"transformers has no causal language model of the type {unknown[0]}")
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "TOKENIZERS_PARALLELISM": "false"}
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    done = read_results(args.results)
    if types := args.types or [name for name in known if name not in done]:
        with tempfile.TemporaryDirectory() as home:
            os.environ |= {"XDG_STATE_HOME": home, "MONARCH_SLURM_SITE": ""}
            sweep(args.results, types, Path(home))
    by_outcome = defaultdict(list)
    for name, result in sorted(read_results(args.results).items()):
        by_outcome[result["outcome"]].append(name)
    print(f"transformers {transformers.__version__} has {len(known)} types.")
    for outcome, names in by_outcome.items():
        print(f"{len(names)} {outcome}", *names if outcome != "right" else ())
    sys.exit(any(outcome in by_outcome for outcome in FAULTS))


if __name__ == "__main__":
    main()
