"""The vLLM engine as a rollout node sees it: it starts vLLM's process, sends it requests, and restarts it."""

import os
import pickle
import shutil
import signal
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import torch

from pulse_swarm.child_process import ChildProcess
from pulse_swarm.errors import CorruptStateError, PatchError, UserError
from pulse_swarm.inference.engine import noise_keys
from pulse_swarm.inference.vllm.server import Added
from pulse_swarm.model.base_model import problem_with_tokens
from pulse_swarm.model.loading import read_config, read_stop_tokens
from pulse_swarm.protocol.manifest import WEIGHTS_FILE
from pulse_swarm.protocol.sampling import Completion, SamplingJob
from pulse_swarm.sync.patch import Patch

ANSWER_SECONDS = 1800.0  # starting takes the longest, as vLLM compiles the model
MAX_FRUITLESS_CRASHES = 3
GPU_MEMORY_SHARE = 0.9  # of what is free, since a desktop may be using the card too
CPU_CACHE_BYTES = 1 << 30

# With these, vLLM reports nothing, fetches nothing, listens on loopback only, and starts no further process.
_VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}


class VllmError(UserError):
    """vLLM does not start, or does not keep running."""


@dataclass(eq=False)
class VllmEngine:
    """An `InferenceEngine` on one device, and its `RolloutWeights`. `reset` starts it, also after a crash."""

    folder: Path
    base_hash: str
    device: torch.device
    bf16: bool
    max_samples: int
    log: Path
    warn: Callable[[str], None] = lambda _: None
    raise_if_cancelled: Callable[[], None] = lambda: None

    def __post_init__(self) -> None:
        self._config = read_config(self.folder)
        self.stop_tokens = read_stop_tokens(self.folder)
        self.max_length: float = 0
        self._child: ChildProcess | None = None
        self._scratch = tempfile.TemporaryFile(dir=self.log.parent)  # noqa: SIM115
        self._added: dict[int, Added] = {}
        self._aborted: list[int] = []
        self._crashes = 0

    def problem_with(self, sequences: Sequence[Sequence[int]], new_tokens: int) -> str | None:
        return problem_with_tokens(self._config, sequences, new_tokens)

    def add(self, number: int, job: SamplingJob) -> None:
        self._added[number] = number, job, noise_keys(job).tolist()

    def flush_prefix_cache(self) -> None:
        """Does nothing: the server flushes it as it changes the weights."""

    def abort(self, number: int) -> None:
        if not self._added.pop(number, None):
            self._aborted.append(number)

    def step(self) -> dict[int, list[Completion]]:
        added, self._added = list(self._added.values()), {}
        finished: dict[int, list[Completion]] = self._call("step", added)
        if finished:
            self._crashes = 0
        return finished

    def reset(self) -> None:
        try:
            if self._child and self._child.is_running():
                found = self._ask("load", self.folder / WEIGHTS_FILE)
            else:
                self._start()
                found = self._ask("hash")
        except (ChildProcessError, PatchError) as error:
            self.close()
            raise VllmError(f"vLLM could not load the model: {error}. {self.log} has its log.") from None
        if found != self.base_hash:
            self.close()
            raise VllmError("vLLM does not hold the model's weights as they are stored, so they cannot be patched.")

    def apply(self, patch: bytes, result_hash: str) -> None:
        Patch.leading_to(result_hash, patch)
        self._empty_scratch().write(patch)
        self._scratch.flush()
        self._call("apply")
        self._empty_scratch()

    def weights_hash(self) -> str:
        return str(self._call("hash"))

    def write_weights(self, file: IO[bytes]) -> None:
        self._empty_scratch()
        self._call("write_patch", self.folder / WEIGHTS_FILE, self.base_hash)
        self._scratch.seek(0)
        shutil.copyfileobj(self._scratch, file)
        self._empty_scratch()

    def close(self) -> None:
        if self._child:
            self._child.kill()
            self._child = None

    def _start(self) -> None:
        options: dict[str, Any] = {"dtype": "bfloat16" if self.bf16 else "float32", "max_num_seqs": self.max_samples}
        variables = os.environ | _VARIABLES
        if self.device.type == "cuda":
            free, total = torch.cuda.mem_get_info(self.device)
            options["gpu_memory_utilization"] = GPU_MEMORY_SHARE * free / total
            index, visible = self.device.index or 0, os.environ.get("CUDA_VISIBLE_DEVICES")
            variables["CUDA_VISIBLE_DEVICES"] = visible.split(",")[index].strip() if visible else str(index)
        else:
            options |= {"enforce_eager": True, "kv_cache_memory_bytes": CPU_CACHE_BYTES, "block_size": 32}
        self._aborted, scratch = [], self._scratch.fileno()
        with self.log.open("ab" if self._crashes else "wb") as log:
            command = "-Pu", "-m", "pulse_swarm.inference.vllm.server", str(scratch)
            streams: dict[str, Any] = {"stdout": log, "stderr": log, "pass_fds": [scratch]}
            self._child = ChildProcess(*command, env=variables, start_new_session=True, **streams)
        self.max_length = self._ask("start", self.folder, sorted(self.stop_tokens), options)

    def _call(self, method: str, *arguments: object) -> Any:
        """Makes a request. If vLLM has crashed, its weights are lost, which is a `CorruptStateError`."""
        if self._child:
            try:
                return self._ask(method, *arguments)
            except ChildProcessError as error:
                self.close()
                self._crashes += 1
                news = f"vLLM has crashed: {error}. {self.log} has its log"
                if self._crashes >= MAX_FRUITLESS_CRASHES:
                    raise VllmError(f"{news}. It keeps crashing, so try --engine builtin.") from None
                self.warn(news)
        raise CorruptStateError("the inference engine")

    def _ask(self, method: str, *arguments: object) -> Any:
        assert self._child
        request, self._aborted = pickle.dumps((self._aborted, method, arguments)), []
        if (answer := self._child.ask(request, ANSWER_SECONDS, self.raise_if_cancelled)) is None:
            status = self._child.popen.returncode
            raise ChildProcessError(signal.strsignal(-status) if status < 0 else f"exit status {status}")
        if isinstance(reply := pickle.loads(answer), Exception):
            raise reply
        return reply

    def _empty_scratch(self) -> IO[bytes]:
        self._scratch.seek(0)
        self._scratch.truncate()
        return self._scratch
