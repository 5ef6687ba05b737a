"""A rank's peak memory while it builds and imports a model, as a multiple of its share.

python -m tests.benchmarks.loading [--gpu] [MODEL [KEY=VALUE...]]

MODEL is a Hugging Face name or folder, or `mixtral` or `qwen3` for a random model of about 200M
parameters in bf16. Add model.name=transformers to load a Llama as transformers' own model.
"""

import argparse
import tempfile
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from monarch_slurm import compat, load_recipe
from monarch_slurm.actor import Actor, current_rank, endpoint, this_host
from monarch_slurm.actor.network import serve_store
from monarch_slurm.launch.preflight import check_launch
from monarch_slurm.models.causal_lm import CausalLMTask
from monarch_slurm.models.hf_config import model_class
from monarch_slurm.parallel.mesh import init_mesh
from monarch_slurm.recipe.parallel_dims import ParallelDims
from monarch_slurm.train.step import build_model
from monarch_slurm.worker.warm_start import warm_up
from tests.support.hf_models import save_model
from tests.support.runs import REPOSITORY

SIZES = {"vocab_size": 32000, "hidden_size": 768, "num_attention_heads": 12, "head_dim": 64}
RANDOM_MODELS = {
    "mixtral": SIZES | {"num_hidden_layers": 4, "intermediate_size": 2048, "num_local_experts": 8},
    "qwen3": SIZES | {"num_hidden_layers": 20, "intermediate_size": 3072},
}


def resident(key):
    """Mapped files count too."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(key))


class Rank(Actor):
    @endpoint
    def load(self, stored, layout, port, on_gpu):
        warm_up()
        if stored.recipe.model.hf_config:  # A worker has imported this before it starts.
            model_class(stored.recipe.model)
        rank = current_rank().rank
        device = torch.device("cuda", rank) if on_gpu else torch.device("cpu")
        if on_gpu:
            torch.cuda.set_device(device)
        store = dist.TCPStore("127.0.0.1", port)
        groups = init_mesh(store, layout, rank, device, timedelta(minutes=5))
        task = CausalLMTask(stored.recipe, None, Path(stored.weights))
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = resident("VmRSS")
        task.restore_constants(model := build_model(task, groups, None))
        task.initialize(model)
        peak = resident("VmHWM") - before + (torch.cuda.max_memory_allocated() if on_gpu else 0)
        return peak, sum(compat.local_tensor(weight).nbytes for weight in model.parameters())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("settings", nargs="*")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if fields := RANDOM_MODELS.get(source := arguments.model):
            source = save_model(Path(folder, "model"), source, dtype=torch.bfloat16, **fields)
        settings = [f"model.init_from={source}", f"run.dir={folder}/run", *arguments.settings]
        recipe = load_recipe(REPOSITORY / "recipes/smollm2_finetune.yaml", settings)
        measure(check_launch(recipe, 1).stored, arguments.gpu)


def measure(stored, on_gpu):
    for workers in (torch.cuda.device_count(),) if on_gpu else (2, 4):
        store, procs = serve_store("127.0.0.1"), this_host().spawn_procs({"gpus": workers})
        loading = procs.spawn("rank", Rank).load
        peak, share = max(
            loading.call(stored, ParallelDims(1, workers), store.port, on_gpu).get().values()
        )
        procs.stop().get()
        print(f"{workers} ranks: {peak / share:.2f} of a share of {share / 2**20:.0f} MiB")


if __name__ == "__main__":
    main()
