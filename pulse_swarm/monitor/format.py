"""Formats events, sizes and counts for people to read."""

import shlex

from rich.filesize import decimal

from pulse_swarm.monitor.events import Event

OPEN_RISK = (
    "the run is open. Anyone who has its address can spoil its model or stall it, "
    "and come back under a new identity after a ban."
)

WHO_SEES_THE_DATA = {
    "approval": (
        "Anyone who has the run's address can join as a rollout node, and will see the training prompts and the system "
        "prompt. Answers and held-out rows go only to peers that you admit. To keep the prompts from strangers too, "
        "begin the run with private = true."
    ),
    "private": "Only peers that you admit will see the prompts. They can read all the data, answers included.",
    "open": "Anyone who has the run's address can read all its data: prompts, answers and held-out rows.",
}

CHANNEL_NAMES = {"updates": "pseudo-gradients", "patches": "weight patches"}

_ORDERS = {
    "admit": "admitted {peer_id}",
    "ban": "banned {peer_id}",
    "pause": "paused the run",
    "resume": "resumed the run",
    "stop": "stopped the run",
    "rollback": "rolled the run back",
    "amend": "amended the run",
    "recover": "restored the run from a backup",
}

_REMEDIES = {"resync": "it rebuilds its weights from the run's history", "reset": "it has reset that state"}


def activity_of(event: Event) -> str | None:
    if event["event"] == "waiting":
        return f"waiting for {event['reason']}"
    return str(event["task"]) if event["event"] == "working" else None


def describe(event: Event) -> str | None:
    """Returns an event's line for the terminal, or None if it has none."""
    match event:
        case {"event": "listening", "peer_id": peer, "name": name}:
            return f"online as {peer}, and listed as {name}"
        case {"event": "briefing"}:
            return _briefing(event)
        case {"event": "memory"}:
            return _memory(event)
        case {"event": "engine", "name": name, "reason": reason}:
            return f"sampling with {'vLLM' if name == 'vllm' else 'the built-in engine'}: {reason}"
        case {"event": "unscored", "reason": reason, "unscored": unscored, "samples": samples}:
            return f"no reward for {unscored} of {samples} {'held-out ' * event['held_out']}completions. {reason}"
        case {"event": "joined", "name": name, "model": model, "rounds": rounds}:
            return f"run {name!r}: {model}, {rounds} rounds"
        case {"event": "dashboard", "url": url}:
            return f"dashboard: {url}"
        case {"event": "left", "name": name, "role": role, "silent": True}:
            return f"{name} ({role}) no longer answers"
        case {"event": "route", "peer_id": peer, "relayed": relayed}:
            return f"{peer} is reached {'through a relay' if relayed else 'directly now'}"
        case {"event": "warning", "text": text}:
            return f"warning: {text}"
        case {"event": "damaged", "file": file}:
            return f"warning: {file} in the state folder was damaged, and is being replaced"
        case {"event": "met" | "left" as change, "name": name, "role": role}:
            return f"{name} ({role}) {'is here' if change == 'met' else 'has left'}"
        case {"event": "corrupt", "what": what, "remedy": remedy}:
            found = f"warning: {what} became corrupt in this node's memory"
            return f"{found}, so {_REMEDIES[remedy]}. If this recurs, test the machine's memory"
        case {"event": "unsaved", "saved_round": saved}:
            return _unsaved(saved)
        case {"event": "caught_up", "round": number, "orders": orders}:
            return f"caught up from the backup: the run is at round {number}, after {counted(orders, 'order')}"
        case {"event": "step", "round": number, "step": step, "skipped": True}:
            return f"warning: round {number}, step {step} was skipped: its gradient was not finite"
        case {"event": "step", "round": number, "step": step, "reward": reward, "seconds": seconds}:
            return f"round {number}, step {step}: reward {reward:.2f} in {seconds:.1f} s"
        case {"event": "synced" | "mirrored", "round": number, "weights_hash": digest, "contributors": contributors}:
            source = counted(len(contributors), "trainer") if contributors else "the base model"
            received = size(sum(event["received_bytes"].values()))
            own = f"; {work_counted(work)}" if any((work := event.get("work", {})).values()) else ""
            return f"round {number}: weights {digest[:12]} from {source}; {received} of updates received so far{own}"
        case {"event": "eval", "round": number, "score": score, "prompts": prompts}:
            return f"round {number}: held-out score {score:.2f} on {counted(prompts, 'prompt')}"
        case {"event": "fork", "round": number, "lost_rounds": lost}:
            return f"going back to round {number}: leaving {counted(lost, 'round')} behind"
        case {"event": "rejected", "peer_id": peer, "reason": reason}:
            return f"refused from {peer}: {reason}"
        case {"event": "applying", "peer_id": peer}:
            return f"this node starts once the organiser approves. Pass this line on to them: pulse-swarm admit {peer}"
        case {"event": "applied", "peer_id": peer, "name": name, "role": role}:
            command = shlex.join(["pulse-swarm", "admit", peer, "--state-dir", event["state_dir"]])
            return f"{name!r} asks to join as a {role}. To approve: {command}"
        case {"event": "order", "action": "amend", "round": int(number)}:
            return f"the organiser has amended the run, from round {number + 1} on"
        case {"event": "amended", "changes": changes}:
            return f"training under the amendment, which changes {', '.join(changes) or 'nothing here'}"
        case {"event": "order", "action": action}:
            return f"the organiser has {_ORDERS[action].format_map(event)}"
        case {"event": "saved", "round": number}:
            return f"state saved at round {number}"
        case {"event": "finished", "round": number, "weights_hash": digest}:
            return f"the run is over ({event['reason']}): round {number} has weights {digest}"
    return None


def size(count: float) -> str:
    return decimal(int(count))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def saving(sent: int, dense: int) -> str:
    return f"{size(sent)} where dense sync takes {size(dense)} ({dense / sent:.1f}x)" if sent else "none sent"


def work_counted(work: Event) -> str:
    """Describes the `work` of a `synced` event: how many samples were accepted, and why others were not."""
    losses = (f", {work[fate]:,} {fate} ({reason})" for fate, reason in work["reasons"].items())
    return f"{counted(work['accepted'], 'sample')} accepted{''.join(losses)}"


def invitation(event: Event) -> str:
    access, invite = event["access"], f" --invite {event['invite']}" if event.get("invite") else ""
    flags = {"trainer": invite, "rollout": invite * (access == "private")}
    lines = [f"  pulse-node --role {role} --bootstrap {event['address']}{more}" for role, more in flags.items()]
    if event["local"]:
        lines.append(
            "Warning: that address is private to this machine. For others, add --listen /ip4/0.0.0.0/tcp/31337."
        )
    elif not event["public"]:
        lines.append(
            "Warning: that address is private, so only your own network can reach it. For the internet, have the port "
            "forwarded to this machine, and add --announce /ip4/PUBLIC_IP/tcp/PORT."
        )
    lines.append(WHO_SEES_THE_DATA[access])
    if access == "open":
        lines.append(f"Warning: {OPEN_RISK}")
    else:
        who = "a node" if access == "private" else "a trainer"
        lines.append(f"Without the invite, {who} waits for the organiser's approval. Give it only to people you trust.")
    if code := event.get("code_hash"):
        lines.append(f"A trainer asks before it runs the reward code. Where nobody can answer, add --trust-code {code}")
    return "\n".join(["", "To join:", *lines, ""])


def parameters(count: int) -> str:
    scale, unit = next((pair for pair in ((1e9, "B"), (1e6, "M"), (1e3, "k")) if count >= pair[0]), (1, ""))
    return f"{count / scale:.3g}{unit} parameters"


def _unsaved(saved_round: int | None) -> str:
    since = "since it first started" if saved_round is None else f"since it saved at round {saved_round}"
    return (
        "warning: this trainer did not stop cleanly. Every committed round is safe. It has lost the steps that it had "
        f"not sent, and what its Adam state, momentum and error buffer had gained {since}"
    )


def _memory(event: Event) -> str:
    places = (("on the GPU", event["on_device"]), ("in host memory", event["on_host"]))
    return (
        f"training in {event['dtype']}{f' on {ranks} ranks' if (ranks := event['ranks']) > 1 else ''}, "
        f"up to {event['micro_batch_tokens']:,} tokens at a time"
        f"{', with gradient checkpointing' * event['gradient_checkpointing']}. "
    ) + ". ".join(f"Kept {place}: {', '.join(pieces)}" for place, pieces in places if pieces)


def _briefing(event: Event) -> str:
    missing = event["download_bytes"]
    download = f"{size(missing)} and the rounds so far" if missing else "what it has missed"
    return (
        f"{event['name']!r} trains {event['model']} ({parameters(event['parameters'])}) "
        f"for {counted(event['rounds'], 'round')}, rewarding {', '.join(event['rewards'])}. "
        f"This node will download {download}, then about "
        f"{size(event['round_bytes'])} a round. It needs about {size(event['memory_bytes'])} of memory on "
        f"{event['device']}, and {size(event['free_memory_bytes'])} is free{': it fits' * event['fits']}."
    )
