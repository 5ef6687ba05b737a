"""A Hugging Face Trainer script as it is written for torchrun. Needs transformers and accelerate.

It trains a small Llama on the bytes of Python's argparse.py, and downloads nothing.
"""

import argparse
import os
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

parser = argparse.ArgumentParser()
parser.add_argument("--output", type=Path, required=True)
parser.add_argument("--steps", type=int, default=60)
args = parser.parse_args()
if not torch.cuda.is_available():
    # accelerate would choose "cpu:0", onto which transformers 5.10 cannot load a checkpoint.
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"

text = torch.tensor(list(Path(argparse.__file__).read_bytes()))
samples = [{"input_ids": row, "labels": row} for row in text.unfold(0, 64, 64)]
set_seed(0)
config = LlamaConfig(
    vocab_size=256,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
)
settings = TrainingArguments(
    output_dir=str(args.output),
    max_steps=args.steps,
    learning_rate=3e-3,
    logging_steps=10,
    save_steps=20,
    save_total_limit=2,
    use_cpu=not torch.cuda.is_available(),
    ddp_backend=None if torch.cuda.is_available() else "gloo",
    disable_tqdm=True,
    report_to=[],
)
trainer = Trainer(LlamaForCausalLM(config), settings, train_dataset=samples)

# The Trainer writes this file last, so a checkpoint that a kill cut short does not have it.
finished = [path.parent for path in args.output.glob("checkpoint-*/trainer_state.json")]
latest = max(finished, key=lambda path: int(path.name.rpartition("-")[2]), default=None)
print(f"starting from {latest.name if latest else 'scratch'}")
trainer.train(resume_from_checkpoint=latest and str(latest))
trainer.save_model()
