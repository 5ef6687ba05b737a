"""Small random models of transformers' main families, made without a network."""

import functools

COMMON = {
    "vocab_size": 320,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "tie_word_embeddings": False,
    "initializer_range": 0.1,  # With the usual 0.02, a wrong mask would hardly change the loss.
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
_WINDOW = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.01}
FAMILIES = {
    "qwen3": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 8},
    "gemma3_text": _WINDOW
    | {"tie_word_embeddings": True, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 24},
    "qwen3_moe": {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "router_aux_loss_coef": 0.01,
    },
    "mixtral": _EXPERTS,
    "gpt_oss": _WINDOW | _EXPERTS | {"max_position_embeddings": 131072},
}
"""By model type, the fields that differ from `COMMON`."""

CHAT_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def small_config(model_type, **fields):
    """The config of a small model. Any model type that knows the fields of `COMMON` will do."""
    from transformers import AutoConfig

    return AutoConfig.for_model(model_type, **COMMON | FAMILIES.get(model_type, {}) | fields)


def small_model(model_type, seed=0, **fields):
    """A model in fp32. Its norms and biases are random too, so that one left unloaded shows."""
    import torch
    from transformers import AutoModelForCausalLM

    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(small_config(model_type, **fields))
        for weight in model.parameters():
            if weight.min() == weight.max():
                weight.add_(0.1 * torch.randn_like(weight))
    return model


def save_model(folder, model_type, *, chat=False, dtype=None, seed=0, **fields):
    """Save a small model, with the `bytes` tokenizer or a chat tokenizer, and return the folder."""
    from monarch_slurm.data.tokenizer import ByteTokenizer

    model = small_model(model_type, seed, **fields)
    (model.to(dtype) if dtype else model).save_pretrained(folder)
    if chat:
        chat_tokenizer().save_pretrained(folder)
    else:
        ByteTokenizer().save(folder)
    return folder


@functools.cache
def chat_tokenizer():
    """A token for each byte, `<|start|>` (256), and `<|end|>` (257), which ends a turn."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    engine = Tokenizer(models.BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    engine.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    engine.decoder = decoders.ByteLevel()
    engine.add_special_tokens(["<|start|>", "<|end|>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=engine, eos_token="<|end|>", chat_template=CHAT_TEMPLATE
    )
