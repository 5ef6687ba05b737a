"""What `train.compile` makes of the blocks of a transformers model."""

from dataclasses import replace
from functools import partial
from unittest.mock import Mock

import pytest
import torch

from monarch_slurm.models import attention
from monarch_slurm.models.transformers_spec import TRANSFORMERS
from monarch_slurm.parallel.mesh import WorkerMesh
from monarch_slurm.parallel.parallelize import parallelize
from monarch_slurm.recipe.parallel_dims import ParallelDims
from tests.models.attention_cases import documents_of
from tests.models.test_hf_forward import TARGETS, TOKENS, changed, ours_and_theirs, recipe_of

pytestmark = pytest.mark.slow

GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "vocab_size_per_layer_input": 320,
    "hidden_size_per_layer_input": 8,
    "global_head_dim": 16,
}
EXPERTS_IN_BLOCK = GEMMA4 | {
    "layer_types": ["full_attention"] * 4,
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 16,
}


def gradients(recipe):
    model, cpu = TRANSFORMERS.build(recipe), torch.device("cpu")
    mesh = WorkerMesh(ParallelDims(1, 1, 1), 0, cpu, None)
    parallelize(model, model.blocks(), {}, recipe, mesh, None)
    TRANSFORMERS.initialize(model, 0)
    TRANSFORMERS.restore_constants(model)
    model(TOKENS, targets=TARGETS).backward()
    return {name: weight.grad for name, weight in model.named_parameters()}


@pytest.mark.parametrize(
    ("family", "fields", "recompute"),
    [
        ("qwen3", {}, "full"),
        pytest.param("gemma4_text", EXPERTS_IN_BLOCK, "none", marks=pytest.mark.long),
        pytest.param(
            "gemma4_text", GEMMA4 | {"num_kv_shared_layers": 2}, "full", marks=pytest.mark.long
        ),
    ],
    ids=["recomputed", "experts_in_the_block", "shared_keys"],
)
def test_blocks_are_compiled_but_not_each_anew(monkeypatch, family, fields, recompute):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    recipe = recipe_of(family, **fields)
    recipe = replace(recipe, data=replace(recipe.data, mask_documents=False))
    expected = gradients(recipe)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    torch.compiler.reset()
    limit = 4 if "num_kv_shared_layers" in fields else 2
    with torch._dynamo.config.patch(recompile_limit=limit, fail_on_recompile_limit_hit=True):
        found = gradients(
            changed(recipe, "train", compile=True, activation_checkpointing=recompute)
        )
    assert graphs
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


def test_documents_that_run_apart_do_not_compile_flex_attention(monkeypatch):
    ours, _ = ours_and_theirs("gemma2")
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(attention, "_flex", flex := Mock(side_effect=lambda query, *_: query))
    documents = documents_of([[3, 70, 7], [80]])
    ours(TOKENS, documents=documents, targets=TARGETS)
    assert flex.call_count == 2
    ours.options = replace(ours.options, packs_documents=False)
    ours(TOKENS, documents=documents, targets=TARGETS)
    assert flex.call_count == 2
