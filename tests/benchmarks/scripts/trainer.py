"""A Hugging Face Trainer script for `script_recovery`. It knows nothing of us."""

import argparse
import os
import time
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments

parser = argparse.ArgumentParser()
parser.add_argument("--output", type=Path, required=True)
parser.add_argument("--save-every", type=int, default=50)
args = parser.parse_args()
# accelerate would choose "cpu:0", onto which transformers 5.10 cannot load a checkpoint.
os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"


class LogSteps(TrainerCallback):
    def on_step_end(self, settings, state, control, **_):
        if settings.process_index == settings.world_size - 1:
            with (args.output / "steps").open("a") as log:
                print(os.getpid(), state.global_step - 1, time.time(), file=log)


torch.manual_seed(0)
samples = [{"input_ids": row, "labels": row} for row in torch.randint(256, (1024, 64))]
config = LlamaConfig(
    vocab_size=256,
    hidden_size=128,
    intermediate_size=384,
    num_hidden_layers=4,
    num_attention_heads=4,
)
settings = TrainingArguments(
    output_dir=str(args.output),
    max_steps=1_000_000,
    per_device_train_batch_size=1,
    save_steps=args.save_every,
    save_total_limit=2,
    use_cpu=True,
    ddp_backend="gloo",
    disable_tqdm=True,
    report_to=[],
)
trainer = Trainer(LlamaForCausalLM(config), settings, train_dataset=samples, callbacks=[LogSteps()])
# Each rank writes its random state on its own, so only the older checkpoint is known to be whole.
saved = sorted(args.output.glob("checkpoint-*"), key=lambda path: int(path.name.split("-")[1]))
trainer.train(resume_from_checkpoint=str(saved[-2]) if len(saved) > 1 else None)
