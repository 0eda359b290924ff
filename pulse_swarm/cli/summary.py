"""What a demo achieved, worked out from its nodes' events."""

from collections import Counter
from collections.abc import Mapping, Sequence

from pulse_swarm.monitor.events import Event
from pulse_swarm.monitor.format import CHANNEL_NAMES, counted, saving

Logs = Mapping[str, Sequence[Event]]


def summary(logs: Logs, seconds: float) -> str:
    evaluations = sorted(_of_kind(logs, "eval"), key=lambda event: event["round"])
    last_sync = [
        max(_of_kind({name: events}, "synced"), key=lambda event: event["time"]) for name, events in logs.items()
    ]
    received, dense = Counter[str](), Counter[str]()
    for event in last_sync:
        received.update(event["received_bytes"])
        dense.update(event["dense_bytes"])

    lines = ["", f"{counted(last_sync[0]['round'], 'round')} in {seconds // 60:.0f} min {seconds % 60:02.0f} s"]
    if evaluations:
        lines += _progress(evaluations[0], evaluations[-1])
    lines += ["", "Bytes received by all nodes:"]
    lines += [
        f"  {name + ':':<18}{saving(received[channel], dense[channel])}" for channel, name in CHANNEL_NAMES.items()
    ]
    if audited := sum(step["audited"] for step in _of_kind(logs, "step")):
        spent, in_all = (sum(step[field] for step in _of_kind(logs, "step")) for field in ("audit_seconds", "seconds"))
        lines += [
            "",
            f"Trainers audited {counted(audited, 'group')} of samples, in {spent / in_all:.1%} of their steps' time.",
        ]
    if not disagreements(logs):
        lines += ["", f"Every node held the same weights in every round. The last: {last_sync[0]['weights_hash']}"]
    return "\n".join(lines)


def disagreements(logs: Logs) -> list[int]:
    """The rounds for which nodes ended up with different weights. A node may skip a round, but not the last."""
    held = [{e["round"]: e["weights_hash"] for e in events if e["event"] == "synced"} for events in logs.values()]
    rounds = sorted(set().union(*held))
    return [n for n in rounds if len({node.get(n) for node in held if n in node or n == rounds[-1]}) > 1]


def _progress(before: Event, after: Event) -> list[str]:
    lines = ["", f"Held-out score: {before['score']:.2f} before, {after['score']:.2f} after"]
    lines.append(f"  (the mean reward of sampled answers to {after['prompts']} prompts that no trainer trained on)")
    lines += ["", "Sample answers:"]
    earlier = {example["prompt"]: example for example in before["examples"]}
    for new in after["examples"]:
        if old := earlier.get(new["prompt"]):
            lines += [f"  {old['prompt']}", f"    before: {_marked(old)}", f"    after:  {_marked(new)}"]
    return lines


def _of_kind(logs: Logs, kind: str) -> list[Event]:
    return [event for events in logs.values() for event in events if event["event"] == kind]


def _marked(example: Event) -> str:
    return f"{example['completion']!r} (reward {example['reward']:g})"
