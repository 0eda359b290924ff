"""The findings on whether the history that is shown can be relied on."""

from pulse_swarm.monitor.dashboard.scene import Health, Scene
from pulse_swarm.monitor.format import counted

SKIPPED_STEPS = 2  # in a row, since one may be a stray overflow


def integrity_findings(scene: Scene) -> list[Health | None]:
    return [_restoring(scene), _dispute(scene) or _disagreement(scene), _unconfirmed(scene), _skipping(scene)]


def _restoring(scene: Scene) -> Health | None:
    text = (
        "This bootstrap was restored from a backup, and waits for the run's trainers. It admits nobody and gives no "
        "order until then. If they are gone for good, run pulse-swarm recover."
    )
    return Health("bad", text) if scene.is_restored else None


def _dispute(scene: Scene) -> Health | None:
    """Names both sides if trainers refuse a round of this history, since the serving node may be the one that errs."""
    chain, head = scene.chronicle.chain, scene.chronicle.head
    refusals = {
        peer: chain[refused]
        for peer, seen in scene.online("trainer").items()
        if (refused := seen.status.refused) and chain.leads_to(refused, head)
    }
    if not refusals or (commit := (header := min(refusals.values(), key=lambda header: header.round)).commit) is None:
        return None
    return Health(
        "bad",
        f"{scene.names(sorted(refusals))} found round {header.round:,} wrong, which {scene.name_of(commit.author)} "
        "committed. One side computes wrongly: ban it, and roll back if the round is wrong and final.",
    )


def _disagreement(scene: Scene) -> Health | None:
    if others := [peer for peer, sync in scene.sync.items() if sync == "differs" and scene.peers[peer].online]:
        verb = "holds" if len(others) == 1 else "hold"
        return Health("bad", f"{scene.names(others)} {verb} other weights than the chain's: is the network split?")
    return None


def _unconfirmed(scene: Scene) -> Health | None:
    """Speaks up once the oldest round that is not final has had a grace to become so."""
    chronicle, final = scene.chronicle, scene.final_round
    if final is None or final == chronicle.head.round:
        return None
    seconds, grace = scene.head_seconds, chronicle.manifest.settings.swarm.grace_seconds
    for number in range(chronicle.head.round, final + 1, -1):
        if (seconds := seconds + sum(chronicle.headers[number].figures.phases or ())) > grace:
            break
    if seconds <= grace:
        return None
    finality = chronicle.chain.finality
    organiser = scene.peers.get(finality.body.bootstrap if finality else "")
    if not organiser or not organiser.online:
        cause = "the organiser's bootstrap is out of reach"
    else:
        cause = "the run is paused" if chronicle.chain.has_halted else "too few trainers have confirmed"
    rounds = counted(chronicle.head.round - final, "round")
    return Health("warning", f"Round {final:,} is the last that is final, as {cause}. {rounds} since may be undone.")


def _skipping(scene: Scene) -> Health | None:
    trainers = [peer for peer, seen in scene.online("trainer").items() if seen.status.skipped_steps >= SKIPPED_STEPS]
    text = f"The steps of {scene.names(sorted(trainers))} are being skipped: their gradients are not finite."
    return Health("bad", text) if trainers else None
