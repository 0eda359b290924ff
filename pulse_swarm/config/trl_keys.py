"""The keys of TRL's and open-r1's GRPO configs that are no setting here, and what to say of each."""

from fnmatch import fnmatchcase
from typing import Any, NamedTuple

_RUN_LENGTH = "A run lasts `rounds` times swarm.inner_steps steps."
_BATCH = "A step has grpo.prompts_per_step times grpo.num_generations completions."

# Those that `init --from-trl` converts.
RENAMED = {
    "model_name_or_path": "Use `model`, at the top of the file.",
    "model_revision": "Use `revision`, at the top of the file.",
    "dataset_name": "Use `data`, at the top of the file.",
    "dataset_prompt_column": "Use `prompt_column`, at the top of the file.",
    "run_name": "Use `name`, at the top of the file.",
    "max_steps": _RUN_LENGTH,
    "num_train_epochs": _RUN_LENGTH,
    "per_device_train_batch_size": _BATCH,
    "gradient_accumulation_steps": _BATCH,
    "eval_steps": "Use task.eval_every, which counts rounds.",
    "save_steps": "Use swarm.save_every, which counts rounds.",
    "lr_scheduler_kwargs": "Use grpo.min_lr_rate.",
}

_IRRELEVANT = {
    "each node chooses how it computes": (
        "bf16* fp16* tf32 dtype torch_dtype attn_implementation *_checkpointing* torch_* use_liger* liger_* use_cache "
        "use_cpu no_cuda auto_find_batch_size per_device_eval_batch_size eval_accumulation_steps disable_dropout "
        "cast_lm_head_to_fp32 pad_to_multiple_of model_init_kwargs dataloader_* dataset_num_proc dataset_streaming"
    ),
    "the swarm spreads the work": (
        "use_vllm vllm_* use_transformers_* transformers_* cache_implementation ds3_* deepspeed fsdp* ddp_* local_rank "
        "accelerator_config parallelism_config average_tokens_across_devices ignore_bias_buffers env"
    ),
    "samples are made as the steps need them, and are at most swarm.max_staleness rounds old": (
        "steps_per_generation generation_batch_size"
    ),
    "see the dashboard, `samples` and --report-to": (
        "log_* logging_* report_to wandb_* trackio_* project disable_tqdm num_completions_to_print debug "
        "include_* skip_memory_metrics"
    ),
    "the bootstrap stores the run, and `export` writes a model": (
        "output_dir overwrite_* save_* push_to_hub* hub_* resume_from_checkpoint load_best_model_at_end "
        "metric_for_best_model greater_is_better"
    ),
    "a run always trains, and scores its held-out prompts": "do_* eval_strategy eval_on_start eval_delay",
    "rewards get every column, and `seed` shuffles": "remove_unused_columns data_seed",
    "prompts are never cut short": "max_prompt_length",
    "it is only for LoRA or quantised weights": "lora_* use_rslora use_dora bnb_* use_bnb_*",
    "it belongs to an option that is off, or not supported": (
        "ref_model_* sapo_* vespo_* entropy_coef_* entropy_target cosine_* repetition_n_grams repetition_max_penalty"
    ),
}

_WHOLE_DISTRIBUTION = "sampling is from the whole distribution, which audits rely on"
_FULL_WEIGHTS = "the swarm trains all the weights, in BF16"
# Why each is not supported, and then the values at which it does nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "top_p": (_WHOLE_DISTRIBUTION, 1),
    "top_k": (_WHOLE_DISTRIBUTION, 0, -1),
    "min_p": (_WHOLE_DISTRIBUTION, 0),
    "repetition_penalty": (_WHOLE_DISTRIBUTION, 1),
    "generation_kwargs": (_WHOLE_DISTRIBUTION, {}),
    "use_peft": (_FULL_WEIGHTS, False),
    "load_in_4bit": (_FULL_WEIGHTS, False),
    "load_in_8bit": (_FULL_WEIGHTS, False),
    "weight_decay": ("it would change every weight, and updates must be sparse", 0),
    "optim": ("the optimizer is Adam", "adamw_torch", "adamw_torch_fused", "adamw_8bit", "paged_adamw_8bit"),
    "num_iterations": ("each group is trained on once", 1),
    "sync_ref_model": ("the reference is always the base model", False),
    "use_bias_correction_kl": ("the KL term always has the correction, since samples are off-policy", True),
    "top_entropy_quantile": ("every token is trained on", 1),
    "entropy_coef": ("there is no entropy bonus", 0),
    "use_adaptive_entropy": ("there is no entropy bonus", False),
    "router_aux_loss_coef": ("there is no loss for a mixture's router", 0),
    "off_policy_mask_threshold": ("the ratio's clips and `delta` bound off-policy samples",),
    "multi_objective_aggregation": ("rewards are summed, and then normalised", "sum_then_normalize"),
    "shuffle_dataset": ("trainers always shuffle their shares", True),
    "trust_remote_code": ("volunteers run no code of a model", False),
    "reward_model_name_or_path": ("load a reward model in a reward function of your own",),
    "datasets": ("a run has one data set. Save the mixture as a file",),
    "dataset_mixture": ("a run has one data set. Save the mixture as a file",),
}


class Verdict(NamedTuple):
    """What a key of TRL's comes to here. A `neutral` one asks for what a run does anyway."""

    kind: str  # neutral, irrelevant or unsupported
    reason: str


def verdict_on(key: str, value: object) -> Verdict | None:
    """Judges a key that is no setting and is not `RENAMED`. Returns None for one that is not known."""
    if key in _UNSUPPORTED:
        reason, *neutral = _UNSUPPORTED[key]
        return (
            Verdict("neutral", "a run does that anyway")
            if value in (None, *neutral)
            else Verdict("unsupported", reason)
        )
    for reason, patterns in _IRRELEVANT.items():
        if any(fnmatchcase(key, pattern) for pattern in patterns.split()):
            return Verdict("irrelevant", reason)
    return None
