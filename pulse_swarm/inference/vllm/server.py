"""The process in which vLLM runs. It has one of its own, since vLLM alters transformers' classes, and may crash."""

import faulthandler
import math
import os
import pickle
import sys
import time
import traceback
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from pulse_swarm.errors import CorruptStateError, NotFiniteError, PatchError
from pulse_swarm.inference.vllm.replica import VllmReplica, flush_prefix_cache
from pulse_swarm.protocol.sampling import Completion, SamplingJob

# The device waits while the node takes a turn, so one request decodes for this long, unless a job ends sooner.
STEP_SECONDS = 0.25

Added = tuple[int, SamplingJob, Sequence[int]]
"""A job's number, the job, and its samples' noise keys."""


class Server:
    """A vLLM engine. Each public method handles one kind of request. Patches go through the file `scratch`."""

    def __init__(self, scratch: int) -> None:
        self._scratch = scratch
        self._jobs: dict[int, list[Completion | None]] = {}

    def start(self, folder: Path, stop_tokens: Sequence[int], options: Mapping[str, Any]) -> int:
        """Starts vLLM, and returns the longest sequence that its KV cache has room for."""
        from vllm import LLM

        self._stop_tokens = list(stop_tokens)
        self._llm = LLM(
            str(folder),
            config_format="hf",  # the folder comes from a peer, and its other files must not decide anything
            load_format="safetensors",
            runner="generate",
            skip_tokenizer_init=True,
            generation_config="vllm",  # or the model's own top-k and top-p would apply
            hf_overrides={"head_dtype": "float32"},
            logprobs_mode="processed_logits",
            logits_processors=["pulse_swarm.inference.vllm.processor:KeyedDraw"],
            worker_extension_cls=VllmReplica.WORKER_EXTENSION,
            max_model_len=-1,
            **options,
        )
        self._weights = self._llm.collective_rpc("pulse_swarm_weights")[0]  # the worker is in this process
        return int(self._llm.llm_engine.model_config.max_model_len)

    def step(self, added: Sequence[Added]) -> dict[int, list[Completion | None]]:
        for number, job, keys in added:
            self._add(number, job, keys)
        engine, deadline = self._llm.llm_engine, time.monotonic() + STEP_SECONDS
        while engine.has_unfinished_requests() and time.monotonic() < deadline:
            for output in engine.step():
                if output.finished:
                    number, sample = map(int, output.request_id.split(":"))
                    self._jobs[number][sample] = _completion_of(output.outputs[0])
            if done := [number for number, completions in self._jobs.items() if all(completions)]:
                return {number: self._jobs.pop(number) for number in done}
        return {}

    def abort(self, numbers: Sequence[int]) -> None:
        names = [f"{number}:{sample}" for number in numbers for sample in range(len(self._jobs.pop(number, ())))]
        if names:
            self._llm.llm_engine.abort_request(names)

    def load(self, path: Path) -> str:
        from pulse_swarm.sync.on_disk import OnDisk

        flush_prefix_cache(self._llm)
        return str(self._weights.load(OnDisk(path)))

    def apply(self) -> None:
        from pulse_swarm.sync.patch import Patch

        patch = Patch(os.fstat(self._scratch).st_size, lambda offset, length: os.pread(self._scratch, length, offset))
        flush_prefix_cache(self._llm)
        self._weights.apply(patch)

    def hash(self) -> str:
        return str(self._weights.hash())

    def write_patch(self, base: Path, base_hash: str) -> None:
        from pulse_swarm.sync.on_disk import OnDisk
        from pulse_swarm.sync.publisher import write_patch

        with os.fdopen(self._scratch, "wb", closefd=False) as file:
            write_patch(OnDisk(base), base_hash, self._weights, "compact", file.write)

    def _add(self, number: int, job: SamplingJob, keys: Sequence[int]) -> None:
        """Makes a request of each sample. The prefix cache then prefills a group's prompt once."""
        from vllm.inputs import tokens_input
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        from pulse_swarm.inference.vllm.processor import DRAW

        self._jobs[number] = [None] * job.samples
        for sample, key in enumerate(keys):
            settings = SamplingParams(
                temperature=0,
                max_tokens=job.max_tokens,
                ignore_eos=True,
                stop_token_ids=self._stop_tokens,
                logprobs=0,
                flat_logprobs=True,
                detokenize=False,
                output_kind=RequestOutputKind.FINAL_ONLY,
                extra_args={DRAW: (key, job.temperature)},
            )
            prompt = tokens_input(list(job.prompts[sample // job.samples_per_prompt]))
            self._llm.llm_engine.add_request(f"{number}:{sample}", prompt, settings)


def _completion_of(output: Any) -> Completion:
    logprobs = [step[token].logprob for token, step in zip(output.token_ids, output.logprobs, strict=True)]
    if not all(map(math.isfinite, logprobs)):
        raise NotFiniteError("its log-probs are not finite")  # NaN stays in the KV cache, so this counts as a crash
    return Completion(tokens=tuple(output.token_ids), logprobs=tuple(logprobs))


def serve(connection: Connection, scratch: int) -> None:
    """Answers each request with a result or one of our errors. Any other error counts as a crash."""
    server = Server(scratch)
    faulthandler.enable()
    with suppress(EOFError, ConnectionError):
        while True:
            aborted, method, arguments = pickle.loads(connection.recv_bytes())
            try:
                server.abort(aborted)
                reply = getattr(server, method)(*arguments)
            except (CorruptStateError, PatchError) as error:
                reply = error
            except Exception as error:
                traceback.print_exc()
                reply = ChildProcessError(f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}")
            connection.send_bytes(pickle.dumps(reply))


if __name__ == "__main__":
    serve(Connection(int(sys.argv.pop())), int(sys.argv.pop()))
