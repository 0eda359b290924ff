"""Whether a rollout node samples with vLLM or with the built-in engine, and why."""

from importlib.util import find_spec
from typing import Literal

import torch
from transformers import PreTrainedConfig

from pulse_swarm.config.resources import MemoryEstimate
from pulse_swarm.errors import UserError
from pulse_swarm.inference.vllm.tracing import FAMILIES, is_patchable
from pulse_swarm.monitor.format import size

EngineChoice = Literal["auto", "builtin", "vllm"]

# Beside the weights, vLLM needs room for CUDA graphs, activations and a KV cache that is worth having.
VLLM_SPARE_GPU_BYTES = 3 * 10**9


def check_choice(choice: EngineChoice, role: str, device: str) -> None:
    """Raises `UserError` if --engine vllm cannot work, whatever the run."""
    if choice == "vllm" and role == "trainer":
        raise UserError("--engine vllm is for rollout nodes. A trainer samples with the built-in engine: leave it out.")
    if choice == "vllm" and not find_spec("vllm"):
        raise UserError("--engine vllm needs vLLM. In pulse-swarm's folder, run: pip install '.[vllm]'")
    if choice == "vllm" and device == "mps":
        raise UserError("vLLM does not run on Apple's GPU. Use --engine builtin.")


def reason_against_vllm(
    choice: EngineChoice, device: torch.device, config: PreTrainedConfig, needs: MemoryEstimate
) -> str | None:
    """Returns why the node uses the built-in engine, or None if it should try vLLM."""
    if choice == "builtin":
        return "--engine asks for it"
    if not is_patchable(config) or _has_changing_rope(config):
        reason = f"vLLM is used only for {', '.join(FAMILIES)} models with fixed rotary frequencies"
        if choice == "vllm":
            raise UserError(f"{reason}, and this run has another. Use --engine builtin.")
        return reason
    if choice == "vllm":
        return None
    if device.type != "cuda":
        return "vLLM is faster only on an NVIDIA card"
    if not find_spec("vllm"):
        return "vLLM, which is faster on this card, is not installed: pip install '.[vllm]'"
    wanted, free = needs.gpu_memory(needs.leanest_plan) + VLLM_SPARE_GPU_BYTES, torch.cuda.mem_get_info(device)[0]
    return f"vLLM would need {size(wanted)} of GPU memory, and {size(free)} is free" if wanted > free else None


def _has_changing_rope(config: PreTrainedConfig) -> bool:
    """Returns whether the frequencies depend on a sequence's length, which vLLM fixes at the longest."""
    return (getattr(config, "rope_parameters", None) or {}).get("rope_type") in ("dynamic", "longrope")
