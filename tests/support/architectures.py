"""Very small configurations of several families of models."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

SMALL = {"vocab_size": 12, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "eos_token_id": 10}
GROUPED = SMALL | {"num_key_value_heads": 1, "intermediate_size": 24, "head_dim": 8}
CONFIGS = {
    "llama": GROUPED | {"tie_word_embeddings": True},
    "qwen3": GROUPED,
    "gemma3_text": GROUPED | {"sliding_window": 4},
    "gpt2": SMALL,
    "gpt_neox": SMALL | {"intermediate_size": 24},
    "mixtral": GROUPED | {"num_local_experts": 3},
    "qwen3_moe": GROUPED | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
}
UNUSUAL_CONFIGS = {
    "gemma2": GROUPED | {"final_logit_softcapping": 1.0},  # caps its logits
    "lfm2": GROUPED | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8},  # half convolution
    "mamba": SMALL | {"state_size": 4},  # no attention at all
}
MIXTURE = {
    "vocab_size": 320,
    "eos_token_id": 2,
    "hidden_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "intermediate_size": 32,
    "initializer_range": 0.12,
}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
# Deep enough, and with enough experts, that BF16 routes some tokens otherwise than FP32 does.
MIXTURES = {
    "gpt_oss": MIXTURE | {"num_local_experts": 32, "num_experts_per_tok": 4, "num_hidden_layers": 6},
    "mixtral": MIXTURE | {"num_local_experts": 8, "intermediate_size": 96, "initializer_range": 0.2},
    "qwen3_moe": MIXTURE
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 32, "norm_topk_prob": True}
    | {"num_hidden_layers": 8, "initializer_range": 0.2},
    "deepseek_v3": MIXTURE
    | LATENT
    | {"n_routed_experts": 32, "num_experts_per_tok": 4, "n_group": 4, "topk_group": 2, "moe_intermediate_size": 32}
    | {"first_k_dense_replace": 1, "num_key_value_heads": 4},
    "llama4_text": MIXTURE | {"num_local_experts": 16, "num_experts_per_tok": 1, "intermediate_size_mlp": 64},
}


def random_model(kind, config):
    """The same on every call, with weights that BF16 holds exactly."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        config = AutoConfig.for_model(kind, **{"initializer_range": 0.2} | config)
        return AutoModelForCausalLM.from_config(config).bfloat16()
