"""The peers of `throughput`, for torchrun: `peer_training DIR PEER` trains a run's stored recipe.

All start from the same weights, and their samples are read before the clock starts.
"""

import json
import os
import sys
import time
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from monarch_slurm.actor.host import die_with_parent
from monarch_slurm.models.hf_import import hf_config, hf_key
from monarch_slurm.models.llama import Llama
from monarch_slurm.parallel.parallelize import uses_bf16
from monarch_slurm.train.schedule import learning_rate
from tests.support.reference import plain_adamw, plain_step, read_run

WARM_UP_STEPS = 10


def prepare(directory):
    recipe, samples = read_run(directory)
    on_gpu = recipe.cluster.device != "cpu" and torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(recipe.cluster.threads_per_proc)
    model = Llama(recipe.model)
    model.initialize(recipe.run.seed)
    return recipe, samples, device, model


def set_up(directory, **options):
    recipe, samples, device, model = prepare(directory)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    mesh = init_device_mesh(device.type, (int(os.environ["WORLD_SIZE"]),))
    precision = MixedPrecisionPolicy(
        torch.bfloat16 if uses_bf16(recipe, device) else None, torch.float32
    )
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=precision, **options)
    optimizer = plain_adamw(model, recipe.optimizer, fused=True)
    return recipe, samples, device, mesh, model, optimizer


def all_samples(recipe, samples):
    return torch.from_numpy(
        samples.training(range(recipe.train.global_batch * recipe.train.steps)).tokens
    )


def own_batches(recipe, samples, device):
    steps = all_samples(recipe, samples).view(recipe.train.steps, recipe.train.global_batch, -1)
    return enumerate(steps.chunk(dist.get_world_size(), dim=1)[dist.get_rank()].to(device), start=1)


def as_theirs(model):
    import transformers

    theirs = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**hf_config(model.config), use_cache=False)
    )
    weights = {hf_key(name): weight for name, weight in model.state_dict().items()}
    theirs.load_state_dict(weights, strict=not model.config.tie_embeddings)
    return theirs


def their_inputs(tokens):
    targets = tokens[..., 1:].contiguous()
    return {"input_ids": tokens[..., :-1], "labels": targets, "shift_labels": targets}


def fsdp2(directory, note, **options):
    recipe, samples, device, _, model, optimizer = set_up(directory, **options)
    for step, tokens in own_batches(recipe, samples, device):
        note(plain_step(model, optimizer, recipe.optimizer, step, tokens)[0])


def trainer(directory, note):
    import transformers

    recipe, samples, device, model = prepare(directory)
    config, model = recipe.optimizer, as_theirs(model)

    class Clock(transformers.TrainerCallback):
        def on_log(self, *_, logs, **__):
            if "loss" in logs:
                note(logs["loss"])

    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    arguments = transformers.TrainingArguments(
        f"{directory}/trainer",
        max_steps=recipe.train.steps,
        per_device_train_batch_size=recipe.train.global_batch // int(os.environ["WORLD_SIZE"]),
        use_cpu=device.type == "cpu",
        ddp_backend="gloo" if device.type == "cpu" else "nccl",
        bf16=uses_bf16(recipe, device),
        ddp_find_unused_parameters=False,
        remove_unused_columns=False,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        report_to=[],
    )
    optimizer = plain_adamw(model.to(device), config, fused=True, lr=1)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: learning_rate(config, n + 1))
    dataset = [their_inputs(tokens) for tokens in all_samples(recipe, samples)]
    InOrder(
        model,
        arguments,
        train_dataset=dataset,
        optimizers=(optimizer, schedule),
        callbacks=[Clock()],
    ).train()


def zero(directory, note, stage):
    import deepspeed

    recipe, samples, device, model = prepare(directory)
    model = as_theirs(model).to(device)
    optimizer = plain_adamw(model, recipe.optimizer, fused=True)
    settings = {
        "train_batch_size": recipe.train.global_batch,
        "gradient_clipping": recipe.optimizer.max_grad_norm,
        "bf16": {"enabled": uses_bf16(recipe, device)},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 2**24},
    }
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)[0]
    for step, tokens in own_batches(recipe, samples, device):
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(recipe.optimizer, step)
        engine.backward(loss := engine(**their_inputs(tokens)).loss)
        engine.step()
        note(loss.item())


PEERS = {
    "fsdp2": fsdp2,
    "fsdp2-zero2": partial(fsdp2, reshard_after_forward=False),
    "trainer": trainer,
    **{f"deepspeed-zero{stage}": partial(zero, stage=stage) for stage in range(4)},
}


def main(directory, peer):
    die_with_parent(os.getppid())  # torchrun starts each worker in a session of its own
    noted = []
    PEERS[peer](directory, lambda loss: noted.append((time.perf_counter(), loss)))
    rate = (len(noted) - WARM_UP_STEPS) / (noted[-1][0] - noted[WARM_UP_STEPS - 1][0])
    losses = [None] * dist.get_world_size()
    dist.all_gather_object(losses, noted[-1][1])
    if dist.get_rank() == 0:
        Path(directory, f"{peer}.json").write_text(json.dumps([rate, sum(losses) / len(losses)]))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
