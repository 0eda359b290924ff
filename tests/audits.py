"""How audits treat honest BF16 samplers and cheats. `python -m audits [PART ...]` prints the tables."""

import random
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from unittest import mock

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from pulse_swarm.config import presets
from pulse_swarm.envs.datasets.rows import Row
from pulse_swarm.envs.environment import Share, SingleTurnEnvironment
from pulse_swarm.inference.builtin import sample
from pulse_swarm.loco.shared_state import SharedState
from pulse_swarm.model.base_model import write_base_model
from pulse_swarm.model.logprobs import PackedBatch, iter_logprobs
from pulse_swarm.model.policy import Policy
from pulse_swarm.protocol.sampling import SamplingJob
from pulse_swarm.sync.on_disk import OnDisk
from pulse_swarm.train.backend import train_step
from pulse_swarm.train.grpo import SCREENED_RIVALS
from pulse_swarm.verify.audit_policy import PROBATION_GROUPS, AuditPolicy
from pulse_swarm.verify.replay import DeviationMeter, jittered, replay
from pulse_swarm.verify.rollouts import AuditVerdict, audit, problem_with_form
from support import cheats
from support.architectures import CONFIGS, MIXTURES, random_model
from support.groups import jobs_of, plan_for
from support.policies import backend_of
from support.runs import settings_with

CPU = torch.device("cpu")
DEMO = presets.sums()
OTHER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
REAL_GROUPS, TINY_GROUPS = 1000, 200
MIXTURE_GROUPS, CHEATING_GROUPS = 200, 8
DEFAULTS = {"learning_rate": 1e-6, "prompts_per_step": 8, "inner_steps": 8, "max_completion_length": 32}
TRIALS, GROUPS_ALLOWED, GROUPS_PER_BATCH = 40, 10, 2


def honest_deviations(folder, prompt, groups, rng, longest):
    """The sampler computes whole jobs in BF16, and the auditor single groups in FP32. Yields temperature, deviation."""
    sampler, auditor = Policy(folder, CPU, trainable=False, bf16=True), Policy(folder, CPU, trainable=False)
    while groups:
        job = SamplingJob(
            prompts=[prompt() for _ in range(min(groups, rng.choice([1, 2, 4, 8])))],
            samples_per_prompt=rng.choice([2, 4, 8]),
            max_tokens=rng.choice([1, 4, 9, 9, 24, longest]),
            temperature=rng.choice([1, 1, 1, 0.7, 0.3, 1.3]),
            seed=rng.getrandbits(63),
        )
        completions = sample(sampler, job)
        assert problem_with_form(job, completions, sampler.stop_tokens) is None
        for number, group in enumerate(cheats.groups_of(job, completions)):
            yield job.temperature, dict(replay(auditor, jobs_of(job), {number: group}))[number]
        groups -= len(job.prompts)


def print_honest(name, found):
    found = list(found)
    severities = [deviation.finding(temperature).severity for temperature, deviation in found]
    errors, margins = (torch.cat([getattr(d, part) * min(1, t) for t, d in found]) for part in ("errors", "margins"))
    cells = [name, len(found), len(errors), f"{errors.median():.3f}", f"{errors.max():.2f}"]
    cells += [f"{(margins > 1e-4).float().mean():.1%}", f"{margins.max():.2f}", f"{max(severities):.2f}"]
    print_row(*cells, sum(severity > 1 for severity in severities))


def honest(scratch):
    rng, real = random.Random(0), model_in(scratch, presets.DEMO_MODEL)
    task = SingleTurnEnvironment(real, DEMO.rows, DEMO.settings, frozenset())

    def question():
        a, b = rng.randrange(2, 99), rng.randrange(2, 9)
        texts = [f"What is {a % 10}+{b}?", f"A shop sells {a} pens a day for {b} days. How many is that? Explain."]
        texts += [f"Write a story about {b} cats.", f"Write Python that adds {a} to each item.", f"Name {b} cities."]
        return task.prompter.tokens(Row(rng.choice(texts), {}))

    print_row(
        "Model", "Groups", "Tokens", "Median error", "Largest", "Draws lost", "By at most", "Severity", "Rejected"
    )
    for kind, config in CONFIGS.items():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **config, initializer_range=0.2))
        model.bfloat16().save_pretrained(scratch / kind)
        digits = lambda: rng.choices(range(10), k=rng.randint(1, 9))  # noqa: E731
        print_honest(f"tiny {kind}", honest_deviations(scratch / kind, digits, TINY_GROUPS, rng, 32))
    print_honest("SmolLM2-135M-Instruct", honest_deviations(real, question, REAL_GROUPS, rng, 64))


def jobs_for(groups, rng, **fixed):
    """Jobs of four random prompts, for a model of `MIXTURES`."""
    for _ in range(groups // 4):
        fields = {
            "prompts": [rng.choices(range(3, 320), k=rng.randint(1, 20)) for _ in range(4)],
            "samples_per_prompt": rng.choice([2, 4, 8]),
            "max_tokens": rng.choice([1, 4, 9, 9, 24, 32]),
            "temperature": rng.choice([1, 1, 1, 0.7, 0.3, 1.3]),
            "seed": rng.getrandbits(63),
        }
        yield SamplingJob(**fields | fixed)


def rejected(auditor, work):
    """How many groups fail, and how many forward passes a group takes. `work` has jobs with their completions."""
    severities = []
    with mock.patch("pulse_swarm.verify.replay.jittered", wraps=jittered) as jitter:
        for job, completions in work:
            found = replay(auditor, jobs_of(job), dict(enumerate(cheats.groups_of(job, completions))))
            severities += [deviation.finding(job.temperature).severity for _, deviation in found]
    return sum(severity > 1 for severity in severities), f"{1 + jitter.call_count / len(severities):.2f}"


def mixtures(scratch, kinds=tuple(MIXTURES)):
    """Honest BF16 samplers before FP32 and BF16 auditors, and then single groups of each cheat."""
    tricks = {
        "Log-probs lowered by 0.5": cheats.shifted_logprobs(0.5),
        "One chosen text": cheats.one_chosen_text(lambda *_: (5, 6, 7, 2)),
        "Another seed": cheats.another_seed,
        "Greedy text": cheats.at_temperature(0.01),
        "Other weights": cheats.other_weights(0.03),
    }
    print_row("Mixture", "Groups", "Rejected without jitter", "In FP32", "Passes", "In BF16", "Passes", *tricks)
    for kind in kinds:
        random_model(kind, MIXTURES[kind]).save_pretrained(folder := scratch / f"mixture-{kind}")
        rng, sampler = random.Random(0), Policy(folder, CPU, trainable=False, bf16=True)
        work = [(job, sample(sampler, job)) for job in jobs_for(MIXTURE_GROUPS, rng)]
        exact, mixed = (Policy(folder, CPU, trainable=True, bf16=bf16) for bf16 in (False, True))
        with mock.patch("pulse_swarm.verify.replay.MAX_JITTERED_REPLAYS", 0):
            cells = [kind, MIXTURE_GROUPS, rejected(exact, work)[0]]
        cells += [*rejected(exact, work), *rejected(mixed, work)]
        for cheat in tricks.values():
            jobs = jobs_for(CHEATING_GROUPS, rng, samples_per_prompt=8, max_tokens=9, temperature=1)
            work = [(job, cheat(Policy(folder, CPU, trainable=False), job)) for job in jobs]
            cells.append(f"{rejected(exact, work)[0]} of {CHEATING_GROUPS}")
        print_row(*cells)


def draw_plan(audit_policy, job):
    return audit_policy.plan(plan_for(job, [audit_policy.draw_tier("peer") for _ in job.prompts]).groups)


class Bench:
    """The demo's task. The trainer is two steps past the weights that samplers name, as it is on average there."""

    def __init__(self, folder):
        self.folder, self.rng = folder, random.Random(0)
        self.named = Policy(folder, CPU, trainable=False)
        self.task = SingleTurnEnvironment(folder, DEMO.rows, DEMO.settings, self.named.stop_tokens)
        self.trainer = self.trained(2, DEMO.settings.grpo.learning_rate)
        self._veteran, sampler = AuditPolicy(1.0, self.rng), Policy(folder, CPU, trainable=False, bf16=True)
        for _ in range(40):
            self.inspect(self._veteran, lambda _, job: sample(sampler, job))

    def trained(self, steps, learning_rate):
        policy = Policy(self.folder, CPU, trainable=True)
        backend = backend_of(policy, DEMO.settings.grpo.model_copy(update={"learning_rate": learning_rate}))
        while steps:
            job = self.task.training_job(rows := self.task.draw(Share(0, 1), self.rng.randrange(999)), steps)
            groups = self.task.reward(rows, job, sample(policy, job))
            train_step(backend, groups)
            steps -= any(group.has_signal for group in groups)
        return policy

    @torch.no_grad()
    def inspect(self, audit_policy, cheat):
        """A step's checks without its backward pass. Returns whether the batch passes."""
        rows = self.rng.sample(self.task.training, GROUPS_PER_BATCH)
        job = self.task.training_job(rows, self.rng.getrandbits(63))
        groups = self.task.reward(rows, job, cheat(self.named, job))
        plan, screened = draw_plan(audit_policy, job), {}
        if trained_on := {number: group for number, group in enumerate(groups) if group.has_signal}:
            meter = DeviationMeter(plan.jobs, packed := PackedBatch(trained_on, CPU), SCREENED_RIVALS)
            for chunk in iter_logprobs(self.trainer, packed, job.temperature):
                meter.add(chunk)
            deviations = meter.deviations(self.trainer.ranks)
            screened = {number: each.finding(job.temperature).severity for number, each in deviations.items()}
        due = {number: groups[number] for number in plan.on_probation + plan.due(screened)}
        replays = replay(self.named, plan.jobs, due) if due else ()
        verdict = audit(((number, each.finding(job.temperature)) for number, each in replays), plan.tolerance)
        if not verdict.fault:
            audit_policy.passed(plan, screened, verdict)
        return not verdict.fault

    def groups_until_caught(self, cheat):
        """Of a peer that has long been honest, and so is audited least."""
        audit_policy = AuditPolicy(1.0, self.rng)
        audit_policy._honest_screenings += self._veteran._honest_screenings
        for size in (PROBATION_GROUPS, self.rng.randint(20, 60)):
            plan = draw_plan(audit_policy, self.task.training_job([self.task.training[0]] * size, 0))
            audit_policy.passed(plan, {}, AuditVerdict())
        for groups in range(GROUPS_PER_BATCH, GROUPS_ALLOWED + 1, GROUPS_PER_BATCH):
            if not self.inspect(audit_policy, cheat):
                return groups
        return None

    def right_answer(self, prompt, _honest):
        row = next(row for row in self.task.training if self.task.prompter.tokens(row) == prompt)
        return (*self.task.prompter.tokenizer.encode(row.columns["answer"]), min(self.named.stop_tokens))

    def in_eight_bits(self):
        policy = Policy(self.folder, CPU, trainable=False)
        for weight in (weight for weight in policy.model.parameters() if weight.dim() == 2):
            blocks = weight.data.view(-1, 32)
            step = blocks.abs().amax(dim=1, keepdim=True).clamp(min=1e-9) / 127
            blocks.copy_((blocks / step).round() * step)
        return policy


def from_policy(policy):
    return lambda _, job: sample(policy, job)


def cheating(scratch):
    bench = Bench(model_in(scratch, presets.DEMO_MODEL))
    tricks = {
        "Another model (360M)": lambda: from_policy(Policy(model_in(scratch, OTHER_MODEL), CPU, trainable=False)),
        "Weights 8 steps away at 2e-5": lambda: from_policy(bench.trained(8, 2e-5)),
        "Log-probs lowered by 0.5": lambda: cheats.shifted_logprobs(0.5),
        "The right answer as one completion in 8": lambda: cheats.one_chosen_text(bench.right_answer),
        "Greedy text": lambda: cheats.at_temperature(0.01),
        "Text from another seed": lambda: cheats.another_seed,
        "Weights in 8 bits": lambda: from_policy(bench.in_eight_bits()),
        "Weights 1 step away at 1e-6": lambda: from_policy(bench.trained(1, 1e-6)),
        "Log-probs lowered by 0.05": lambda: cheats.shifted_logprobs(0.05),
        "Temperature 0.95": lambda: cheats.at_temperature(0.95),
    }
    print_row("Cheat", f"Caught within {GROUPS_ALLOWED} groups", "Median groups")
    for name, make in tricks.items():
        cheat = make()
        caught = [groups for _ in range(TRIALS) if (groups := bench.groups_until_caught(cheat))]
        print_row(name, f"{len(caught)} of {TRIALS}", f"{median(caught):g}" if caught else "")


def cost(scratch):
    """Against the trainer's own computing alone: no waiting for samples, no exchange and no outer step."""
    folder, rng = model_in(scratch, presets.DEMO_MODEL), random.Random(0)
    sampler, policy = Policy(folder, CPU, trainable=False, bf16=True), Policy(folder, CPU, trainable=True)
    print_row("Settings", "Peer", "Groups", "Audited", "Share of the steps' time")
    for name, changes, steps in (("The demo's", {}, 42), ("The defaults, 32 tokens", DEFAULTS, 11)):
        settings, audit_policy, totals = settings_with(DEMO.settings, **changes), AuditPolicy(1.0, rng), {}
        task = SingleTurnEnvironment(folder, DEMO.rows, settings, policy.stop_tokens)
        shared = SharedState(OnDisk(folder), settings)
        backend = backend_of(policy, settings.grpo)
        for number in range(steps):
            if number % (2 * settings.swarm.inner_steps) == 0:  # samples are up to a round old
                backend.start_from(shared.theta)
            job = task.training_job(rows := task.draw(Share(0, 1), number), rng.getrandbits(63))
            kind = "proven" if audit_policy.is_proven("peer") else "newcomer"
            plan, groups = draw_plan(audit_policy, job), task.reward(rows, job, sample(sampler, job))
            began = time.perf_counter()
            result = train_step(backend, groups, plan, shared.weights_at)
            figures = len(rows), len(result.verdict.cleared), result.audit_seconds, time.perf_counter() - began
            totals[kind] = totals.get(kind, 0) + torch.tensor(figures)
            audit_policy.passed(plan, result.loss.screened, result.verdict)
        for kind, (groups, audited, spent, in_all) in totals.items():
            print_row(name, kind, int(groups), int(audited), f"{spent / in_all:.1%}")


def model_in(scratch, name):
    if not (scratch / name).exists():
        write_base_model(name, None, scratch / name)
    return scratch / name


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        parts = {"honest": honest, "mixtures": mixtures, "cheats": cheating, "cost": cost}
        for part in sys.argv[1:] or parts:
            parts[part](Path(folder))
