"""The interface of an inference engine, and the built-in one."""

from collections.abc import Callable, Sequence
from typing import Protocol

from pulse_swarm.errors import NotFiniteError
from pulse_swarm.inference.sampling import sample
from pulse_swarm.model.policy import Policy, VersionedWeights
from pulse_swarm.protocol.sampling import Completion, SamplingJob


class InferenceEngine(Protocol):
    """Generates completions from one version of the weights. It knows nothing of rewards or peers."""

    @property
    def stop_tokens(self) -> frozenset[int]: ...

    def update_weights(self, weights: VersionedWeights) -> None:
        """Sets the weights of later jobs. The tensors must not change until the next call."""

    def generate(self, job: SamplingJob) -> list[Completion]:
        """Returns the groups of a job's prompts, end to end. Raises `NotFiniteError` if the log-probs are NaN."""

    def problem_with(self, sequences: Sequence[Sequence[int]], new_tokens: int) -> str | None:
        """Returns why the model cannot read these sequences and add `new_tokens` to each, if it cannot."""


class BuiltinEngine:
    """Samples with a transformers model. It loads new weights only when a job needs them."""

    def __init__(self, policy: Policy, raise_if_cancelled: Callable[[], None] = lambda: None) -> None:
        self.policy = policy
        self.stop_tokens = policy.stop_tokens
        self._raise_if_cancelled = raise_if_cancelled
        self._weights: VersionedWeights | None = None

    def update_weights(self, weights: VersionedWeights) -> None:
        self._weights = weights

    def generate(self, job: SamplingJob) -> list[Completion]:
        if self._weights:
            self.policy.use(self._weights)
        try:
            return sample(self.policy, job, self._raise_if_cancelled)
        except NotFiniteError:
            self.policy.invalidate()
            raise

    def problem_with(self, sequences: Sequence[Sequence[int]], new_tokens: int) -> str | None:
        return self.policy.problem_with(sequences, new_tokens)
