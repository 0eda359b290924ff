"""Very small configurations of several families of models."""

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
