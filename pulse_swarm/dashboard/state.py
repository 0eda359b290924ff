"""The JSON behind the page and `pulse-swarm status`. See docs/dashboard.md."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.link import Link
from pulse_swarm.protocol.messages import Evaluation, Manifest
from pulse_swarm.protocol.roster import Sighting

Json = dict[str, Any]

_ROLE_ORDER = {"trainer": 0, "rollout": 1, "bootstrap": 2}
_ADDRESS = re.compile(r"/(ip[46]|dns[46]?)/\S+")  # a peer may be waiting for one


def swarm_state(manifest: Manifest, chain: Chain, head: Link, peers: Mapping[str, Sighting], now: float) -> Json:
    links = chain.between(chain.root, head)
    history = [_round(link, manifest) for link in links]
    reported: list[Evaluation | None] = [evaluation for link in links for evaluation in link.figures.evaluations]
    reported += [seen.status.body.evaluation for seen in peers.values() if seen.standing == "trainer"]
    evaluations = _evaluations(reported, {link.id: link.round for link in (chain.root, *links)})
    return {
        "run": chain.root.id,
        "name": manifest.settings.name,
        "model": manifest.model_name,
        "parameters": manifest.parameters,
        "exchange": manifest.settings.swarm.exchange,
        "round": head.round,
        "rounds": manifest.settings.rounds,
        "commit": head.id,
        "weights_hash": head.weights_hash,
        "peers": sorted(
            (_peer(seen, chain, head, now) for seen in peers.values()),
            key=lambda peer: (_ROLE_ORDER[peer["role"]], peer["name"], peer["peer_id"]),
        ),
        "history": history,
        "evaluations": [evaluation.model_dump(exclude={"examples"}) for evaluation in evaluations],
        "examples": [example.model_dump() for latest in evaluations[-1:] for example in latest.examples],
        "bytes": {
            channel: {size: sum(entry["bytes"][channel][size] for entry in history) for size in ("sent", "dense")}
            for channel in ("updates", "patches")
        },
    }


def _round(link: Link, manifest: Manifest) -> Json:
    """Sizes are those of the blobs that the commit names: each counted once, however many peers fetched it."""
    figures = link.figures
    return {
        "round": link.round,
        "commit": link.id,
        "contributors": figures.contributors,
        "steps": figures.steps,
        "samples": figures.samples,
        "reward": figures.reward,
        "bytes": {
            "updates": {"sent": figures.update_bytes, "dense": 4 * manifest.parameters * (len(link.contributors) + 1)},
            "patches": {"sent": figures.patch_bytes, "dense": 2 * manifest.parameters},
        },
    }


def _evaluations(reported: Iterable[Evaluation | None], rounds: Mapping[str, int]) -> list[Evaluation]:
    """One for each scored round of this history. A score in the chain goes before one in a status."""
    by_round: dict[int, Evaluation] = {}
    for evaluation in reported:
        if evaluation and rounds.get(evaluation.commit) == evaluation.round:
            by_round.setdefault(evaluation.round, evaluation)
    return [by_round[number] for number in sorted(by_round)]


def _peer(seen: Sighting, chain: Chain, head: Link, now: float) -> Json:
    status, online = seen.status.body, seen.is_live(now)
    at = status.head
    comparable = at is not None and at.round <= head.round and status.role != "bootstrap"
    return {
        "peer_id": seen.status.author,
        "name": status.name,
        "role": status.role,
        "device": status.device,
        "online": online,
        "activity": _ADDRESS.sub("an address", status.activity) if online or status.activity == "finished" else "gone",
        "round": at and at.round,
        "weights_hash": at and at.weights_hash,
        "agrees": at.weights_hash == chain.ancestor_at(head, at.round).weights_hash if at and comparable else None,
    }
