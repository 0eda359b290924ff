"""A trainer's checks of its own memory. Home hardware has no ECC, so a bit may flip at any time."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from pulse_swarm.errors import CorruptStateError, NotFiniteError, PeerError, UserError
from pulse_swarm.loco.outer_optimizer import OuterOptimizer
from pulse_swarm.train.backend import TrainBackend

Result = TypeVar("Result")


class SelfCheck:
    """Compares the shared state with its commit, and resets corrupt state that is the trainer's own.

    Checks may run on any thread while `theta` does not change. The rest runs on the compute thread.
    """

    def __init__(self, outer: OuterOptimizer, backend: TrainBackend) -> None:
        self.failure: CorruptStateError | None = None
        """Set from when the shared state is found corrupt until it has been replaced."""
        self.resets: deque[str] = deque()
        """What has been reset and not reported yet."""
        self._outer, self._backend = outer, backend
        self._expected = self._base_hash = outer.state_hash()

    def expect(self, state_hash: str) -> None:
        """Notes that the shared state has moved on."""
        self._expected = state_hash

    def replaced(self, state_hash: str | None) -> None:
        """Notes that the shared state has been loaded afresh: that of a commit, or else the base model's."""
        self._expected, self.failure = state_hash or self._base_hash, None

    def check_shared(self) -> None:
        """Raises `CorruptStateError` unless the shared state has the hash that its commit names."""
        if self.failure or self._outer.state_hash() != self._expected:
            self.failure = CorruptStateError("the weights")
            raise self.failure

    def check_all(self, is_suspect: bool = False) -> None:
        """Checks the shared state, and then repairs the rest from it."""
        self.check_shared()
        self.repair(is_suspect)

    def repair(self, is_suspect: bool = False) -> None:
        """Resets whatever of the trainer's own state is corrupt. It `is_suspect` after a result that is not finite."""
        self.resets.extend([*self._backend.repair(self._outer.origin, is_suspect), *self._outer.repair()])

    @contextmanager
    def before_blaming(self) -> Iterator[None]:
        """Lets a `PeerError` through only if this trainer's own state is right."""
        try:
            yield
        except PeerError:
            self.check_shared()
            raise

    def sampling(self, job: Callable[[], Result]) -> Result:
        """Runs a job that samples, and once more after a repair if its log-probs are not finite."""
        try:
            return job()
        except NotFiniteError:
            self.check_all(is_suspect=True)
        try:
            return job()
        except NotFiniteError:
            raise UserError(
                "The model's log-probs are not finite, though its weights pass their checks. If other trainers say "
                "the same, the run has diverged and its organiser has to roll it back. If not, try --dtype float32."
            ) from None
