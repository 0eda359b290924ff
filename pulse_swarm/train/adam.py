"""Adam without weight decay, with both moments in a byte each. `pulse_kernels.optimizer` defines the format."""

import math
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from pulse_kernels.optimizer import AdamStep, adam_step, encode_moments
from pulse_swarm.config.settings import GrpoSettings
from pulse_swarm.loco.error_feedback import is_sane
from pulse_swarm.loco.layout import Layout
from pulse_swarm.sync.spans import LazySpans, Spans, split_span
from pulse_swarm.train.master_weights import MasterWeights
from pulse_swarm.train.parameters import LocalParameters

# The first moment is stored within these multiples of the second's root: the first at any betas, and the second at
# those for which Adam itself has no bound. A wider range has coarser steps.
MAX_RATIO, UNBOUNDED_RATIO = 32.0, 4.0
STEPS = "adam/steps"
MOMENTS = {"adam/ratios": torch.int8, "adam/roots": torch.uint8}


class Adam:
    """Steps the master weights. State that is on the host passes through the device a span at a time."""

    def __init__(
        self, parameters: LocalParameters, master: MasterWeights, settings: GrpoSettings, on_host: bool
    ) -> None:
        self.moments = {name: parameters.zeros(dtype, on_host) for name, dtype in MOMENTS.items()}
        self.steps = 0
        self._parameters, self._master, self._on_host = parameters, master, on_host
        self._betas = settings.adam_beta1, settings.adam_beta2
        self.ratio_unit = _ratio_bound(*self._betas) / 127

    @property
    def max_step(self) -> float:
        """A bound on how far one step moves a weight, in learning rates."""
        return MAX_RATIO / (1 - self._betas[0])

    def step(
        self, gradients: Mapping[int, Tensor], gradient_scale: float, learning_rate: float, epsilon: float
    ) -> None:
        self.steps += 1
        first, second = (1 - beta**self.steps for beta in self._betas)
        rule = AdamStep(gradient_scale, *self._betas, learning_rate / first, second**-0.5, epsilon, self.ratio_unit)
        weights, device = self._parameters.weights(), self._parameters.device
        for number, gradient in gradients.items():
            for span in split_span(len(gradient)):
                stored = [tensors[number][span] for tensors in (self._master.low_bits, *self.moments.values())]
                low_bits, ratios, roots = state = [tensor.to(device, copy=self._on_host) for tensor in stored]
                key = hash((self.steps, number, span.start)) % 2**31
                adam_step(weights[number][span], low_bits, ratios, roots, gradient[span].to(device), rule, key)
                for home, tensor in zip(stored, state, strict=True) if self._on_host else ():
                    home.copy_(tensor)

    def reset(self) -> None:
        self.steps = 0
        for tensors in self.moments.values():
            for tensor in tensors:
                tensor.zero_()

    def load(self, saved: Mapping[str, Spans]) -> bool:
        """Takes its state from a checkpoint, which only rank 0 reads. If that is corrupt, resets and returns False."""
        parameters, absent = self._parameters, torch.empty(0)
        if parameters.ranks.rank == 0 and STEPS not in saved:
            saved = _from_format_1(saved, parameters.layout, self.ratio_unit)
        steps = int(parameters.fetch(saved.get(STEPS, absent), slice(0, 1), torch.int64))
        self.reset()
        for name, tensors in self.moments.items() if steps > 0 else ():
            for span in split_span(parameters.layout.size):
                parameters.write(tensors, span, parameters.fetch(saved.get(name, absent), span, MOMENTS[name]))
        self.steps = max(0, steps)
        return steps >= 0


def _ratio_bound(beta1: float, beta2: float) -> float:
    """Returns the most that the first moment can be, over the root of the second, by Cauchy and Schwarz."""
    if beta1**2 >= beta2:
        return UNBOUNDED_RATIO
    return min(MAX_RATIO, (1 - beta1) / math.sqrt((1 - beta2) * (1 - beta1**2 / beta2)))


def _from_format_1(saved: Mapping[str, Spans], layout: Layout, ratio_unit: float) -> dict[str, Spans]:
    """Converts FP32 moments, which have a tensor for each of the model's. The steps are -1 if any is corrupt."""
    steps, means, squares = (
        {name: saved[key] for name in layout.shapes if (key := f"adam/{state}/{name}") in saved}
        for state in ("step", "exp_avg", "exp_avg_sq")
    )
    tensors = *steps.values(), *means.values(), *squares.values()
    if not all(is_sane(tensor[span]) for tensor in tensors for span in split_span(len(tensor))):
        return {STEPS: torch.tensor([-1])}

    def encoded(which: int, span: slice) -> Tensor:
        mean, square = (layout.concatenated(moment)[span] for moment in (means, squares))
        return encode_moments(mean, square.abs().sqrt(), ratio_unit, span.start % 2**31)[which]

    moments = {name: LazySpans(layout.size, MOMENTS[name], partial(encoded, n)) for n, name in enumerate(MOMENTS)}
    return {STEPS: torch.tensor([max((int(each[:]) for each in steps.values()), default=0)]), **moments}
