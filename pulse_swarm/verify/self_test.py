"""An engine's self-test: a few of its draws, held to an audit's limits beside the plainest way to make them.

The reference is made first and kept as tables, so the engine may then have all of the device's memory.
"""

import torch
from torch import Tensor

from pulse_kernels.inference import gumbel_noise
from pulse_swarm.config.settings import Settings
from pulse_swarm.errors import NotFiniteError
from pulse_swarm.inference.engine import InferenceEngine, generate, noise_keys
from pulse_swarm.model.policy import Policy
from pulse_swarm.protocol.sampling import Completion, SamplingJob
from pulse_swarm.verify.replay import AuditFinding, Deviation

PROMPTS, SAMPLES, TOKENS = ((1, 2, 3), (4, 5)), 3, 6


class SelfTest:
    """Samples a small job without a KV cache, and with noise that is drawn on the CPU."""

    @torch.no_grad()
    def __init__(self, policy: Policy, settings: Settings) -> None:
        temperature, self._tolerance = settings.grpo.temperature, settings.swarm.audit_tolerance
        self._job = SamplingJob(
            prompts=PROMPTS, samples_per_prompt=SAMPLES, max_tokens=TOKENS, temperature=temperature, seed=2**62 + 1
        )
        keys, decoder = noise_keys(self._job), policy.uncached_decoder()
        logits = decoder.prefill([prompt for prompt in PROMPTS for _ in range(SAMPLES)])
        tables: list[Tensor] = []
        draws: list[Tensor] = []
        for position in range(TOKENS):
            if draws:
                logits = decoder.decode(draws[-1].argmax(dim=1, keepdim=True).to(policy.device))
            tables.append((logits[:, 0].cpu() / temperature).log_softmax(dim=1))
            noise = gumbel_noise(keys, torch.full_like(keys, position), torch.arange(logits.shape[2]))
            draws.append(tables[-1] + noise)
        self._tables, self._draws = torch.stack(tables, dim=1), torch.stack(draws, dim=1)

    def problem_with(self, engine: InferenceEngine) -> str | None:
        """Returns what an audit would find wrong with most of the engine's samples, if anything.

        A few may fail: a mixture of experts routes some tokens otherwise, which an audit excuses and this cannot.
        """
        try:
            findings = sorted(map(self._judge, generate(engine, self._job), self._tables, self._draws))
        except NotFiniteError:
            return "log-probs that are not finite"
        typical = findings[(len(findings) - 1) // 2]
        return None if typical.severity <= self._tolerance else typical.reason

    def _judge(self, completion: Completion, table: Tensor, draws: Tensor) -> AuditFinding:
        """Compares a sample up to the first token that is not the reference's, which after a near tie is no fault."""
        tokens = torch.tensor(completion.tokens)
        length = min(len(tokens), 1 + int((tokens == draws.argmax(dim=1)[: len(tokens)]).cumprod(dim=0).sum()))
        places = torch.arange(length), tokens[:length]
        differences = torch.tensor(completion.logprobs[:length]) - table[places]
        margins = draws[:length].amax(dim=1) - draws[places]
        return Deviation(differences, margins, length).finding(self._job.temperature)
