"""Whether a run is making rounds, and so whether it has a pace and a time to go."""

from typing import Literal

from pulse_swarm.monitor.dashboard.scene import Json, Scene

OVERDUE_ROUNDS = 3

Progress = Literal["training", "waiting", "overdue", "paused", "finished"]


def progress_of(scene: Scene) -> Progress:
    """Returns `waiting` if too few trainers are ready for the next round, or the serving node is far behind them."""
    chronicle = scene.chronicle
    rules, typical = chronicle.manifest.settings.swarm, chronicle.round_seconds
    if scene.ending:
        return "finished"
    if chronicle.chain.orders.state != "running":  # a stop ends the run only once it has taken effect
        return "paused"
    ready = sum(scene.sync[peer] == "in_sync" for peer in scene.online("trainer"))
    if ready < (1 if chronicle.head.round else rules.min_trainers):
        return "waiting"
    return "overdue" if typical and scene.head_seconds > OVERDUE_ROUNDS * typical + rules.grace_seconds else "training"


def pace(scene: Scene) -> Json:
    """Returns the progress, with the seconds that a round takes and that the rest will if the run is training."""
    chronicle, progress = scene.chronicle, progress_of(scene)
    typical = chronicle.round_seconds if progress == "training" else None
    rounds_left = max(0, chronicle.manifest.settings.rounds - chronicle.head.round)
    return {
        "progress": progress,
        "round_seconds": typical and round(typical, 3),
        "seconds_left": typical and round(typical * rounds_left, 1),
    }
