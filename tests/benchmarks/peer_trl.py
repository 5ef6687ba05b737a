"""The peer of `finetuning`: `peer_trl.py JOB` trains with TRL, and replaces JOB by the result.

It imports nothing of ours, so that it can run in an environment of its own.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import datasets
import peft
import torch
import transformers
import trl


class TimedTrainer(trl.SFTTrainer):
    """Counts the tokens in the loss of each step, and starts the clock after the warm-up."""

    warm_up, began, first_loss = 0, None, None

    def training_step(self, model, inputs, num_items_in_batch=None):
        if self.state.global_step == self.warm_up:
            self.began, self.tokens = now(), 0
        if self.began:
            self.tokens += (inputs["labels"][:, 1:] != -100).sum()
        loss = super().training_step(model, inputs, num_items_in_batch)
        self.first_loss = self.first_loss or loss.item()
        return loss


def now():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def train(job, folder):
    recipe = job["recipe"]
    model, lora, train = recipe["model"], recipe["lora"], recipe["train"]
    on_cpu, is_bf16 = recipe["cluster"]["device"] == "cpu", train["precision"] == "bf16"
    # Like ours, the trained weights are fp32, and a frozen base has the precision of the passes.
    dtype = torch.bfloat16 if is_bf16 and lora["rank"] else torch.float32
    config = trl.SFTConfig(
        folder,
        model_init_kwargs={"dtype": dtype, "attn_implementation": job["attention"]},
        packing=True,
        max_length=model["seq_len"],
        per_device_train_batch_size=train["global_batch"],
        max_steps=train["steps"],
        bf16=is_bf16,
        use_cpu=on_cpu,
        gradient_checkpointing=train["activation_checkpointing"] != "none",
        torch_compile=train["compile"],
        optim="adamw_torch_fused",
        learning_rate=recipe["optimizer"]["lr"],
        lr_scheduler_type="constant",
        dataloader_drop_last=True,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    adapters = lora["rank"] and peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=lora["rank"],
        lora_alpha=lora["alpha"],
        lora_dropout=lora["dropout"],
        target_modules=lora["targets"] or "all-linear",
    )
    trainer = TimedTrainer(
        job["weights"],
        config,
        train_dataset=datasets.Dataset.from_list(job["conversations"]),
        processing_class=transformers.AutoTokenizer.from_pretrained(job["weights"]),
        peft_config=adapters,
    )
    trainer.warm_up = job["warm_up"]
    trainer.train()
    return int(trainer.tokens) / (now() - trainer.began), trainer.first_loss


if __name__ == "__main__":
    # With more GPUs in sight, the Trainer would spread each batch over them.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    path = Path(sys.argv[1])
    with tempfile.TemporaryDirectory() as output:
        path.write_text(json.dumps(train(json.loads(path.read_text()), output)))
