"""Makes a tiny random model of any type, by shrinking the default config of that type."""

import copy
import dataclasses
import itertools
import re

import torch
import transformers

VOCABULARY = 320
REACH = 32
"""Windows, chunks and the like. As in real models, this is more than the launch's check runs."""
_MAX_PARAMETERS = 10**7

_SIZES = {
    0: "num_kv_shared_layers num_mtp_layers num_nextn_predict_layers",
    0.1: "initializer_range init_std router_aux_loss_coef aux_loss_coef",
    1: "first_k_dense_replace num_dense_layers topk_group n_groups depth num_blocks num_res_blocks"
    " conf_num_hidden_layers num_global_layers",
    2: "num_experts_per_tok moe_k moe_topk n_group num_key_value_heads swa_num_key_value_heads"
    " linear_num_key_heads o_groups hc_sinkhorn_iters hc_mult hc_count zero_expert_num"
    " num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers"
    " num_decoder_layers num_encoder_layers n_mamba_heads index_num_heads",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads"
    " encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads"
    " swa_num_attention_heads linear_num_heads linear_num_value_heads indexer_n_heads"
    " num_experts num_local_experts n_routed_experts moe_num_experts",
    8: "v_head_dim rotary_dim mamba_n_heads mamba_num_heads mamba_d_state state_size ssm_state_size"
    " index_n_heads index_num_local_tokens",
    16: "head_dim swa_head_dim dim_head kv_channels attention_head_size qk_rope_head_dim"
    " qk_nope_head_dim linear_head_dim linear_key_head_dim linear_value_head_dim mamba_head_dim"
    " indexer_head_dim kv_lora_rank q_lora_rank o_lora_rank hc_lowrank laurel_rank adapter_rank"
    " hidden_size_per_layer_input router_hidden_size chunk_size mamba_chunk_size"
    " moe_intermediate_size expert_ffn_hidden_size num_position_embeddings position_embedding_size",
    32: "index_head_dim base_channels codebook_size shared_intermediate_size"
    " shared_expert_intermediate_size shared_experts_intermediate_size"
    " moe_shared_expert_intermediate_size",
    REACH: "sliding_window sliding_window_size window_size attention_window_size local_attention"
    " attention_chunk_size keep_window_size index_topk indexer_budget floor_scale rel_extent"
    " log_scaling_n_floor index_pool_size",
    64: "hidden_size d_model n_embd emb_dim embedding_size input_embedding_size out_hidden_size"
    " output_embedding_size text_hidden_size hidden_size_global backbone_hidden_size"
    " output_proj_dims vision_output_dim projector_input_dim projector_output_dim output_channels"
    " adapter_in_dim adapter_out_dim adapter_input_size downsample_hidden_size mm_embed_dim"
    " ext_pw_out_channel depthwise_separable_out_channel nemo_conv_channels",
    96: "intermediate_size intermediate_size_mlp dense_intermediate_size ffn_dim ffn_hidden_size"
    " first_dense_intermediate_size mlp_only_intermediate_size decoder_ffn_dim encoder_ffn_dim"
    " d_inner dff dim_ff feed_forward_size mlp_dim",
    128: "mamba_d_ssm",
    256: "max_position_embeddings n_positions n_ctx max_seq_len",
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
"""The value of each of these fields, in a config that has the field and has not turned it off."""

_CONVOLUTION = {"layer_types": ["conv", "full_attention"]}
_HEAD_DIM = {"head_dim": 16}
_HYBRID = {"num_hidden_layers": 3, "layers_block_type": ["mamba", "hybrid", "hybrid"]}
_SHARED_KEYS = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
_GEMMA4 = _SHARED_KEYS | {"global_head_dim": 32}
_GEMMA4_EXPERTS = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
_ASSISTANT = {
    "text_config": {"vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 96}
    | {"num_hidden_layers": 2, "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
}
_LOOP = {"loop_layer_index_start": 1, "loop_layer_index_end": 2, "loop_num_passes": 2}
CHANGES = {
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 64},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {"rope_type": "default", "rope_theta": 1e4}
            | {"mrope_section": [4, 2, 2]}
        }
    },
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 96, "moe_top_k": 2},
    },
    "deepseek_v4": {
        "num_key_value_heads": 1,
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": REACH},
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    # Past this window, transformers breaks ties by the length of the row, padding included.
    "doge": {"keep_window_size": 256},
    "dory": {"num_hidden_layers": 4, "layer_types": None, "n_input_layers": 1}
    | {"n_output_layers": 1},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "dots3_note_text": {"sliding_window": REACH, "head_dim": 32, "swa_head_dim": 32}
    | {"swa_num_attention_heads": 2, "swa_num_key_value_heads": 2, "swa_q_lora_rank": 16}
    | {"swa_kv_lora_rank": 16, "swa_qk_nope_head_dim": 16, "swa_v_head_dim": 8},
    "emu3": {"vocabulary_map": {"<image>": VOCABULARY - 1}},
    "emu3_vqgan": {"base_channels": 32, "channel_multiplier": [1, 1], "hidden_size": 32},
    "encodec": {"num_filters": 4},
    "flint": {"mlp_only_layers": [0]},
    "gemma3n_vision": {"model_args": {"channel_multiplier": 0.02}},
    "gemma3n_text": _SHARED_KEYS | {"activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    "gemma4_assistant": _ASSISTANT,
    "gemma4_text": _GEMMA4 | _GEMMA4_EXPERTS | {"enable_moe_block": True},
    "gemma4_unified_assistant": _ASSISTANT,
    "gemma4_unified_text": _GEMMA4,
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "hrm_text": {"L_cycles": 2},
    "hunyuan_v1_dense": _HEAD_DIM,
    "hunyuan_v1_moe": _HEAD_DIM,
    "inkling2_loop_text": _LOOP
    | {"num_hidden_layers": 3, "layer_types": None, "n_layers_per_attn_res_block": 1},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"num_hidden_layers": 3, "kv_source_layers": None, "mlp_only_layers": [0]}
    | {"layer_types": ["sliding_attention", "indexed_attention", "indexed_attention"]},
    "lfm2": _CONVOLUTION,
    "lfm2_moe": _CONVOLUTION,
    "mamba2": {"num_heads": 8},
    "minimax_m3_vl_text": {"index_block_size": 16, "index_topk_blocks": 2},
    "ministral": _HEAD_DIM,
    "mllama_text_model": {"num_hidden_layers": 3, "cross_attention_layers": [1]},
    "nemotron": {"num_key_value_heads": 2},
    # With fewer heads, the indexer's scores would be tied at 0, with the same effect as for doge.
    "qwen4_exp_text": {"indexer_n_heads": 24, "indexer_kv_heads": 1, "indexer_head_dim": 16}
    | {"indexer_budget": REACH, "indexer_compress_ratio": 4},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"axial_pos_shape": [16, 16], "axial_pos_embds_dim": [32, 32]},
    "roc_bert": {"shape_vocab_size": 64, "pronunciation_vocab_size": 64},
    "rwkv": {"rescale_every": 1},  # as any model of more than six layers does
    "t5": {"d_ff": 96, "d_kv": 16},
    "xlm": {"causal": True},
    "xlnet": {"attn_type": "uni"},
    "xmod": {"default_language": "en_XX"},
    "zamba": _HYBRID,
    "zamba2": _HYBRID,
    "zaya": {"num_experts_per_tok": 1},
}
"""By model type, what else a tiny config needs to be valid, or to have the family's features."""
_REQUIRED = {"gemma4_assistant": _ASSISTANT}
"""By model type, the fields without which even the default config is invalid."""


def tiny_fields(default):
    """The fields that make a config like `default` tiny, causal and free of randomness."""
    fields, unused_tokens = {}, itertools.count(VOCABULARY - 1, -1)
    values = {f.name: vars(default).get(f.name) for f in dataclasses.fields(default)}
    declared = {f.name: f.default for f in dataclasses.fields(default)}
    for name, value in values.items():
        if isinstance(value, transformers.PreTrainedConfig):
            kind = {"model_type": value.model_type} if value.model_type else {}
            fields[name] = kind | tiny_fields(value)
        elif name in SIZES and isinstance(declared[name], int | float) and declared[name] > 0:
            fields[name] = SIZES[name]
        elif re.search("drop|jitter", name) and isinstance(value, float):
            fields[name] = 0.0
        elif re.search("token_(id|index)$", name) and value:
            fields[name] = next(unused_tokens) if value not in range(4) else value
        elif name == "is_decoder":
            fields[name] = True
    if (heads := values.get("num_key_value_heads")) and heads == values.get("num_attention_heads"):
        fields["num_key_value_heads"] = SIZES["num_attention_heads"]
    return fields | _one_layer_of_each_kind(values) | CHANGES.get(default.model_type, {})


def _one_layer_of_each_kind(values):
    depth = values.get("num_hidden_layers")
    lists = {
        name: value
        for name, value in values.items()
        if isinstance(value, list) and len(value) == depth and re.search("layer|types", name)
    }
    if not lists:
        return {}
    kinds = list(dict.fromkeys(zip(*lists.values(), strict=True)))
    kinds *= 1 if kinds[1:] else 2
    shortened = zip(lists, map(list, zip(*kinds, strict=True)), strict=True)
    return {"num_hidden_layers": len(kinds), **dict(shortened)}


def tiny_model(model_type):
    """A model of the class that this type is published as. No two of its tensors are equal."""
    kind = transformers.CONFIG_MAPPING[model_type]
    fields = tiny_fields(kind(**copy.deepcopy(_REQUIRED.get(model_type, {}))))
    config, auto = kind(**fields), transformers.AutoModelForCausalLM
    if "text_config" in fields and kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        auto = transformers.AutoModelForImageTextToText
    if "audio_encoder" in fields:
        auto = transformers.AutoModelForTextToWaveform
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32)
    if model.num_parameters() > _MAX_PARAMETERS:
        name, largest = max(model.named_parameters(), key=lambda named: named[1].numel())
        raise ValueError(f"The model is not tiny: {name} is {list(largest.shape)}.")
    for tensor in model.state_dict().values():
        if tensor.is_floating_point() and tensor.numel():
            tensor.add_(
                torch.randn_like(tensor), alpha=0.1 if tensor.min() == tensor.max() else 0.02
            )
    return model
