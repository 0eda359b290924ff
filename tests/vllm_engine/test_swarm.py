"""A real swarm whose rollout node samples with vLLM."""

import psutil
import pytest

from support.processes import ENDLESS, Swarm, assert_agree, wait_until
from support.tool_swarm import wait_for_audited_episodes, write_tool_run

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]


def accepted_after(trainer, rollout, round_number):
    return trainer.expect("step", lambda step: step["round"] > round_number and rollout.peer_id in step["samplers"])


@pytest.mark.parametrize("kind", ["llama", "qwen2"])
def test_a_vllm_node_joins_late_passes_audits_and_survives_a_crash_and_a_rollback(kind, write_model, tmp_path):
    with Swarm(tmp_path, write_model(kind, initializer_range=0.05)) as swarm:
        small = {"prompts_per_step": 2, "num_generations": 4, "max_completion_length": 4, "held_out": 0}
        swarm.write_run(rounds=ENDLESS, temperature=0.8, learning_rate=1e-3, **small)
        bootstrap = swarm.bootstrap()
        trainer = swarm.node("trainer-1", bootstrap.address)
        trainer.reach(34)  # so the node loads the snapshot of round 20, and writes that of round 40
        bootstrap.order("pause")
        rollout = swarm.node("rollout-1", bootstrap.address, "--engine", "vllm", "--dtype", "bfloat16")
        assert rollout.expect("engine")["name"] == "vllm"
        joined = rollout.reach(34)["round"]
        bootstrap.order("resume")
        accepted_after(trainer, rollout, joined + 8)

        bootstrap.order("pause")
        (engine,) = (p for p in psutil.Process(rollout.popen.pid).children() if p.name() != "p2pd")
        engine.kill()
        bootstrap.order("resume")
        assert "vLLM has crashed: Killed" in rollout.expect("warning")["text"]
        crashed = rollout.expect("corrupt")
        resumed = rollout.expect("synced", lambda e: e["time"] > crashed["time"] and e["round"] > crashed["round"])
        last = accepted_after(trainer, rollout, resumed["round"] + 1)["round"]

        bootstrap.order("pause")
        bootstrap.order("rollback", trainer.events("synced")[-1]["round"] - 2)
        forked = rollout.expect("fork")["time"]
        bootstrap.order("resume")
        trainer.expect("step", lambda step: step["time"] > forked and rollout.peer_id in step["samplers"])
        bootstrap.order("pause")
        wait_until(lambda: len({p.events("synced")[-1]["commit"] for p in (trainer, rollout)}) == 1, "one head")

        audited = sum(step["audited"] for step in trainer.events("step"))
        print(f"{audited} groups audited in {last} rounds")
        assert (audited >= 8, trainer.events("rejected")) == (True, [])
        assert "snapshot" in {event["what"] for event in rollout.events("fetched")}
        assert "sampling with vLLM" in rollout.output
        assert_agree(trainer, rollout)
        for process in (rollout, trainer, bootstrap):
            process.interrupt()


def test_its_turns_of_episodes_pass_audits(tool_model, tmp_path):
    with Swarm(tmp_path, tool_model) as swarm:
        write_tool_run(swarm, tool_model)
        bootstrap = swarm.bootstrap()
        rollout = swarm.node("rollout-1", bootstrap.address, "--engine", "vllm", "--dtype", "bfloat16")
        rollout.reach(0)
        trainer = swarm.node("trainer-1", bootstrap.address, "--trust-code", bootstrap.expect("inviting")["code_hash"])
        accepted_after(trainer, rollout, 6)
        wait_for_audited_episodes(trainer, rollout)
        for process in (rollout, trainer, bootstrap):
            process.interrupt()
