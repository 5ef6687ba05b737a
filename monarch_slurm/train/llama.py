"""A Llama-architecture language model. Its parameters are named as in Hugging Face's."""

import hashlib
import math
from functools import lru_cache

import torch
from torch import Tensor, nn
from torch.nn import functional

from monarch_slurm.checkpoint.staging import locate
from monarch_slurm.recipe.schema import ModelSection

BYTE_VOCABULARY = 256
_INIT_STD = 0.02
_INIT_ROWS = 64


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.eps)


class Attention(nn.Module):
    def __init__(self, config: ModelSection) -> None:
        super().__init__()
        self.head_dim = config.dim // config.heads
        kv_dim = (config.kv_heads or config.heads) * self.head_dim
        self.q_proj = nn.Linear(config.dim, config.dim, bias=False)
        self.k_proj = nn.Linear(config.dim, kv_dim, bias=False)
        self.v_proj = nn.Linear(config.dim, kv_dim, bias=False)
        self.o_proj = nn.Linear(config.dim, config.dim, bias=False)

    def forward(self, x: Tensor, rotation: Tensor) -> Tensor:
        query, key, value = (
            projection(x).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        attended = functional.scaled_dot_product_attention(
            _rotate(query, rotation),
            _rotate(key, rotation),
            value,
            is_causal=True,
            enable_gqa=key.shape[1] != query.shape[1],
        )
        output: Tensor = self.o_proj(attended.transpose(1, 2).flatten(2))
        return output


class SwiGLU(nn.Module):
    def __init__(self, config: ModelSection) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.dim, config.ffn_width, bias=False)
        self.up_proj = nn.Linear(config.dim, config.ffn_width, bias=False)
        self.down_proj = nn.Linear(config.ffn_width, config.dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x))
        return output


class Block(nn.Module):
    def __init__(self, config: ModelSection) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.dim, config.norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = RMSNorm(config.dim, config.norm_eps)
        self.mlp = SwiGLU(config)

    def forward(self, x: Tensor, rotation: Tensor) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), rotation)
        output: Tensor = x + self.mlp(self.post_attention_layernorm(x))
        return output


class Llama(nn.Module):
    def __init__(self, config: ModelSection) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = nn.Embedding(BYTE_VOCABULARY, config.dim)
        self.layers = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm = RMSNorm(config.dim, config.norm_eps)
        self.lm_head = nn.Linear(config.dim, BYTE_VOCABULARY, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        """The logits of the token after each one."""
        rotation = _rotation(self.config, tokens.shape[1], tokens.device)
        x = self.embed_tokens(tokens)
        for layer in self.layers:
            x = layer(x, rotation)
        logits: Tensor = self.lm_head(self.norm(x))
        return logits

    @torch.no_grad()
    def initialize(self, seed: int) -> None:
        """Give the same weights under any sharding, with each rank drawing only its own rows."""
        for name, parameter in self.named_parameters():
            local, (first_row, *_) = locate(parameter)
            if parameter.dim() == 1:
                local.fill_(1)
            elif len(local):
                feeds_residual = name.endswith(("o_proj.weight", "down_proj.weight"))
                std = _INIT_STD / math.sqrt(2 * self.config.layers) if feeds_residual else _INIT_STD
                local.copy_(std * _normal_rows(f"{seed}/{name}", first_row, *local.shape))


def _normal_rows(seed: str, first: int, count: int, width: int) -> Tensor:
    blocks = []
    for block in range(first // _INIT_ROWS, -(-(first + count) // _INIT_ROWS)):
        digest = hashlib.sha256(f"{seed}/{block}".encode()).digest()
        generator = torch.Generator().manual_seed(int.from_bytes(digest[:8], "little"))
        blocks.append(torch.randn(_INIT_ROWS, width, generator=generator))
    return torch.cat(blocks)[first % _INIT_ROWS :][:count]


@lru_cache(maxsize=4)
def _rotation(config: ModelSection, length: int, device: torch.device) -> Tensor:
    """The cosines and sines of rotary embedding, stacked."""
    head_dim = config.dim // config.heads
    frequencies = config.rope_theta ** -(torch.arange(0, head_dim, 2) / head_dim)
    angles = (torch.arange(length)[:, None] * frequencies).repeat(1, 2)
    return torch.stack([angles.cos(), angles.sin()]).to(device)


def _rotate(x: Tensor, rotation: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return (x * rotation[0] + torch.cat([-second, first], dim=-1) * rotation[1]).to(x.dtype)
