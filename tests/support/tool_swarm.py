"""A real swarm that trains the tool model on an environment."""

from support.processes import ENDLESS, wait_until
from support.tool_model import CODE, TEMPLATE

SEEDED = """
class Seeded(Track):
    def reset(self, seed, **kwargs):
        return super().reset(seed % 3)
"""
RUN = f"""
model = "{{model}}"
open = true
rounds = {ENDLESS}

[task]
tools = ["t.py:double"]
environment_factory = "t.py:Seeded"
max_tool_calling_iterations = 2
allowed_hosts = ["localhost:9"]
chat_template = '''{{template}}'''
held_out = 12
eval_every = 2

[grpo]
learning_rate = 2e-3
prompts_per_step = 4
max_completion_length = 24

[swarm]
inner_steps = 2
grace_seconds = 10.0
"""
OWN_TEMPLATE = TEMPLATE + "{# the run's own #}"


def write_tool_run(swarm, model):
    """It has no data: the environment makes its tasks, and gives the rewards."""
    (swarm.folder / "t.py").write_text(CODE + SEEDED)
    (path := swarm.folder / "run.toml").write_text(RUN.format(model=model, template=OWN_TEMPLATE))
    return path


def wait_for_audited_episodes(trainer, rollout):
    """Waits until a node is past its probation, on episodes that have called tools."""

    def steps():
        return [step for step in trainer.events("step") if rollout.peer_id in step["samplers"]]

    wait_until(lambda: sum(step["audited"] for step in steps()) >= 8, f"audits of {rollout.folder.name}")
    assert any(step["metrics"]["tools/call_frequency"] > 0.5 for step in steps())
    assert trainer.events("rejected") == []
