"""The receiving side of PULSESync for a `vllm.LLM`."""

from typing import Any

from pulse_swarm.errors import PatchError


class VllmReplica:
    """Keeps a `vllm.LLM` at the version that a `Publisher`'s BF16 patches lead to, in place.

    Make the engine with `worker_extension_cls=VllmReplica.WORKER_EXTENSION`.
    """

    WORKER_EXTENSION = "pulse_swarm.inference.vllm.worker.WorkerExtension"

    def __init__(self, llm: Any) -> None:
        if llm.llm_engine.vllm_config.parallel_config.worker_extension_cls != self.WORKER_EXTENSION:
            raise PatchError("make the LLM with worker_extension_cls=VllmReplica.WORKER_EXTENSION")
        self._llm = llm

    @property
    def hash(self) -> str:
        """The weights hash of what the engine computes with. Each use reads every weight."""
        return self._update(None)

    def apply(self, patch: bytes) -> None:
        """Applies a patch, checks the result's hash and flushes the prefix cache. On `PatchError` nothing changes."""
        flush_prefix_cache(self._llm)
        self._update(bytes(patch))

    def _update(self, patch: bytes | None) -> str:
        reply: dict[str, str] = self._llm.collective_rpc("pulse_swarm_update", args=(patch,))[0]
        if "error" in reply:
            raise PatchError(reply["error"])
        return reply["hash"]


def flush_prefix_cache(llm: Any) -> None:
    """Drops the keys and values that the present weights have computed. Call it before they change."""
    if llm.llm_engine.has_unfinished_requests() or not llm.reset_prefix_cache():
        raise RuntimeError("vLLM's weights cannot change while it has requests: let them finish, or abort them")
