"""The extension of vLLM's worker that loads, patches and hashes the tensors that its model computes with."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from huggingface_hub import snapshot_download

from pulse_swarm.errors import CorruptStateError, PatchError
from pulse_swarm.inference.vllm.tracing import FAMILIES, find_tensors, is_patchable

if TYPE_CHECKING:
    from pulse_swarm.sync.live import LiveWeights


class WorkerExtension:
    """vLLM mixes this class into its worker. Errors come back as text, since an exception would stop the engine."""

    model_config: Any
    parallel_config: Any
    get_model: Callable[[], Any]

    def pulse_swarm_update(self, patch: bytes | None) -> dict[str, str]:
        """Applies a patch, if one is given. Returns the weights hash that it reads back, or else the error."""
        from pulse_swarm.sync.patch import Patch

        try:
            if patch is None:
                return {"hash": self.pulse_swarm_weights().hash()}
            self.pulse_swarm_weights().apply(parsed := Patch.from_bytes(patch))
        except PatchError as error:
            return {"error": str(error)}
        except CorruptStateError:
            return {"error": "the weights did not keep what was written to them: start vLLM again"}
        return {"hash": parsed.result_hash}

    def pulse_swarm_weights(self) -> "LiveWeights":
        """Returns the model's tensors as BF16 weights. They are found anew each time, in case vLLM has moved them."""
        from pulse_swarm.sync.live import LiveWeights
        from pulse_swarm.sync.on_disk import OnDisk
        from pulse_swarm.sync.tensors import Spec

        config = self.model_config
        if not is_patchable(config.hf_config):
            raise PatchError(f"vLLM can be patched only with a model of these families: {', '.join(FAMILIES)}")
        if config.quantization or config.dtype not in (torch.bfloat16, torch.float32):
            raise PatchError('patches are of BF16 weights: start vLLM with dtype="bfloat16", and no quantization')
        if self.parallel_config.world_size > 1:
            raise PatchError("a model that is split over cards cannot be patched: run one engine for each card")
        folder = Path(config.model)
        if not folder.is_dir():
            folder = Path(snapshot_download(config.model, revision=config.revision, local_files_only=True))
        tensors = find_tensors(self.get_model(), {name: spec.shape for name, spec in OnDisk(folder).specs.items()})
        return LiveWeights(tensors, {name: Spec(torch.bfloat16, tuple(each.shape)) for name, each in tensors.items()})
