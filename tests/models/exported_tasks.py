"""Tasks whose exports `test_task_export.py` looks at."""

import torch
from torch import nn

from monarch_slurm import Task
from tests.support.hf_models import chat_tokenizer, small_model


class Plain(Task):
    def model(self):
        return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))

    def dataset(self):
        return torch.randn(64, 4, generator=torch.Generator().manual_seed(0))

    def loss(self, model, batch):
        return (model(batch) - batch).square().mean()


class Averaged(Plain):
    """Exports a running average of a weight, which only its `state` holds."""

    name = "average.pt"

    def state(self, model):
        self.average = torch.zeros(4, 4)
        return {"average": self.average}

    def after_step(self, model, step):
        self.average.lerp_(model[0].weight, 0.5)

    def export(self, model, folder):
        torch.save({"average": self.average, **model.state_dict()}, folder / self.name)


class Language(Task):
    """A model of transformers, with adapters that were added in one of several ways, or none."""

    adapters = "none"

    def model(self):
        self.tokenizer, model = chat_tokenizer(), small_model("qwen3_moe", tie_word_embeddings=True)
        if self.adapters == "none":
            return model
        import peft

        config = peft.LoraConfig(
            target_modules=["q_proj"], modules_to_save=["post_attention_layernorm"]
        )
        if self.adapters == "wrapped":
            return peft.get_peft_model(model, config)
        if self.adapters == "injected":
            return peft.inject_adapter_in_model(config, model)
        model.add_adapter(config)
        return model

    def dataset(self):
        return torch.randint(256, (64, 8), generator=torch.Generator().manual_seed(0))

    def loss(self, model, batch):
        return model(input_ids=batch, labels=batch).loss
