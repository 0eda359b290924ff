"""The JSON of /api/v1/state and `pulse-swarm status`. See docs/dashboard.md."""

from collections import Counter
from collections.abc import Mapping
from typing import get_args

from pulse_swarm.monitor.dashboard.chronicle import Chronicle
from pulse_swarm.monitor.dashboard.health import findings
from pulse_swarm.monitor.dashboard.peers import link_rows, peer_rows
from pulse_swarm.monitor.dashboard.progress import pace
from pulse_swarm.monitor.dashboard.scene import Json, Scene
from pulse_swarm.monitor.dashboard.sync import Sync
from pulse_swarm.protocol.header import CommitHeader
from pulse_swarm.protocol.messages import Evaluation
from pulse_swarm.protocol.reports import reward_metric


def swarm_state(scene: Scene, last: int | None = None) -> Json:
    """With `last`, it has only so many rounds and so many scores, besides the first score."""
    chronicle = scene.chronicle
    scores = [chronicle.scores[number] for number in sorted(chronicle.scores)]
    shown = scores if last is None else scores[:1] + scores[max(1, len(scores) - last) :]
    return {
        **run_facts(chronicle),
        **standing(scene),
        "next_round": scene.under_way._asdict(),
        "peers": peer_rows(scene),
        "applicants": applicant_rows(scene),
        "links": link_rows(scene),
        "history": [round_row(chronicle, header) for header in chronicle.latest(last)],
        "evaluations": [score_row(chronicle, score) for score in shown],
        "examples": [example.model_dump() for example in scene.examples or ()],
        "events": scene.news,
    }


def run_facts(chronicle: Chronicle) -> Json:
    manifest = chronicle.manifest
    return {
        "run": chronicle.chain.root.id,
        "name": manifest.settings.name,
        "model": manifest.model_name,
        "parameters": manifest.parameters,
        "exchange": manifest.settings.swarm.exchange,
        "rounds": manifest.settings.rounds,
        "reward_funcs": chronicle.functions,
    }


def standing(scene: Scene) -> Json:
    chronicle, head = scene.chronicle, scene.chronicle.head
    (worst, *others), nodes = findings(scene), Counter(scene.sync.values())
    return {
        "round": head.round,
        "commit": head.id,
        "weights_hash": head.weights_hash,
        "final_round": scene.final_round,
        "state": chronicle.chain.orders.state,
        "ending": scene.ending,
        **pace(scene),
        "health": worst._asdict() | {"also": [health._asdict() for health in others]},
        "sync": {sync: nodes[sync] for sync in get_args(Sync)},
        "served_by": scene.me,
        "rejected": scene.rejected,
        "bytes": {channel: dict(sizes) for channel, sizes in chronicle.totals.items()},
    }


def applicant_rows(scene: Scene) -> list[Json]:
    return [{"peer_id": each.peer, "name": each.name, "role": each.role} for each in scene.applicants]


def round_row(chronicle: Chronicle, header: CommitHeader) -> Json:
    figures = header.figures
    return {
        "round": header.round,
        "commit": header.id,
        "weights_hash": header.weights_hash,
        "contributors": figures.contributors,
        "steps": figures.steps,
        "samples": figures.samples,
        "reward": figures.reward,
        "rewards": by_function(chronicle, figures.metrics),
        "changed": changed_share(chronicle, header),
        "seconds": figures.phases and {phase: round(spent, 3) for phase, spent in figures.phases._asdict().items()},
        "bytes": chronicle.sizes_of(header),
    }


def score_row(chronicle: Chronicle, score: Evaluation) -> Json:
    return {
        **score.model_dump(include={"round", "commit", "score", "prompts"}),
        "samples": score.prompts * chronicle.manifest.settings.task.num_generations_eval,
        "rewards": by_function(chronicle, score.metrics),
    }


def by_function(chronicle: Chronicle, metrics: Mapping[str, float]) -> dict[str, float]:
    return {name: metrics[metric] for name in chronicle.functions if (metric := reward_metric(name)) in metrics}


def changed_share(chronicle: Chronicle, header: CommitHeader) -> float | None:
    changed = header.figures.changed
    return None if changed is None else changed / max(1, chronicle.manifest.parameters)
