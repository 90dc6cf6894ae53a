"""Every causal language model of transformers, shrunk. Each is a program in the form of those in current_libraries.py.

`language_models:llama` names one. Run as a script, this prints their names.
"""

import functools

import torch
from current_libraries import _device, _fill, _tokens

MOST_PARAMETERS = 3_000_000
#: For each size, the names that configurations have for it.
SIZES = {
    32: "vocab_size vocab_size_per_layer_input intermediate_size ffn_dim d_ff n_inner decoder_ffn_dim encoder_ffn_dim "
    "ffn_hidden_size dff moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size d_inner "
    "hidden_size d_model n_embd emb_dim embed_dim embedding_size word_embed_proj_dim lru_width",
    64: "max_position_embeddings n_positions n_ctx",
    8: "head_dim d_kv d_head kv_channels kv_lora_rank q_lora_rank qk_rope_head_dim qk_nope_head_dim v_head_dim "
    "rotary_dim state_size hidden_size_per_layer_input",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts",
    2: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_key_value_heads "
    "num_experts_per_tok moe_k eos_token_id",
    1: "n_group topk_group bos_token_id first_k_dense_replace",
    0: "pad_token_id",
}

_LINEAR_ATTENTION = dict(
    num_hidden_layers=4,
    linear_key_head_dim=8,
    linear_value_head_dim=8,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
)
_MAMBA = dict(mamba_n_heads=4, mamba_d_state=8, mamba_chunk_size=4)
#: What some configurations need besides. A hybrid model must keep a layer of each kind.
OWN_SETTINGS = {
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"), _LINEAR_ATTENTION),
    "bamba": _MAMBA | dict(attn_layer_indices=[1]),
    "granitemoehybrid": _MAMBA | dict(layer_types=["mamba", "attention"]),
    "jamba": dict(attn_layer_period=2, attn_layer_offset=1),
    "mamba2": dict(head_dim=16, n_groups=1, chunk_size=4),
    "recurrent_gemma": dict(num_hidden_layers=3),
    "lfm2_moe": dict(layer_types=["conv", "full_attention"], num_dense_layers=1),
    "gemma3n_text": dict(num_kv_shared_layers=0),
    "gpt_neo": dict(attention_types=[[["global", "local"], 1]]),
    "dots1": dict(n_shared_experts=1),
    "xmod": dict(default_language="en_XX"),
    "zaya": dict(num_experts_per_tok=1),
}


def _settings(kind, usual):
    sizes = {name: size for size, names in SIZES.items() for name in names.split() if name in usual}
    if "kv_lora_rank" in sizes:  # Latent attention has as many heads for keys as for queries.
        sizes["num_key_value_heads"] = 4
    for part in ("text_config", "vision_config"):
        if usual.get(part):
            sizes[part] = _settings(usual[part].get("model_type"), usual[part])
    return sizes | OWN_SETTINGS.get(kind, {})


def _small(kind):
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(kind, **_settings(kind, AutoConfig.for_model(kind).to_dict()))
    with torch.device("meta"):
        if AutoModelForCausalLM.from_config(config).num_parameters() > MOST_PARAMETERS:
            raise ValueError(f"{kind} does not shrink")
    return _fill(AutoModelForCausalLM.from_config(config, dtype=torch.float32), 0.2).eval()


def _program(kind, on_cuda):
    """A batch that is padded on the left: forward, backward and three generated tokens."""
    model = _small(kind).to(_device(on_cuda))
    ids = _tokens(2, 6)
    ids[0, :2] = 0
    ids = ids.to(model.device)
    mask = (ids != 0).long()
    logits = model(input_ids=ids, attention_mask=mask, use_cache=False).logits
    logits = logits * mask[..., None]  # What a model gives for padding has no meaning, unless it is NaN.
    logits.square().mean().backward()
    gradients = torch.cat([each.grad.flatten().cpu() for each in model.parameters() if each.grad is not None])
    options = dict(max_new_tokens=3, min_new_tokens=3, do_sample=False, pad_token_id=0)
    return model.device, (logits.detach(), gradients, model.generate(input_ids=ids, attention_mask=mask, **options))


def __getattr__(kind):
    if kind.startswith("__"):
        raise AttributeError(kind)
    return functools.partial(_program, kind.replace("_dash_", "-"))


if __name__ == "__main__":
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    print(*(kind.replace("-", "_dash_") for kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
