"""The round with the best held-out score, and the patches that lead to it."""

from collections.abc import Iterable
from math import inf

from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.link import Link
from pulse_swarm.protocol.messages import BestRound, Evaluation
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.store.snapshots import load_snapshots, patches_to


def load_best(folder: StateFolder) -> BestRound | None:
    return folder.record("best", BestRound)


def find_best(
    folder: StateFolder, chain: Chain, head: Link, known: BestRound | None, heard: Iterable[Evaluation] = ()
) -> BestRound | None:
    """On the history of `head`. `heard` has scores that no commit carries yet. The earlier round wins a tie."""
    scores = [score for score in (known and known.evaluation, head.scoreboard.best, *heard) if score]
    scores.sort(key=lambda score: (-score.score, score.round))
    best = next((s for s in scores if chain.leads_to(s.commit, head) and chain[s.commit].round == s.round), None)
    if best is None:
        return None
    patches = patches_to(chain[best.commit], load_snapshots(folder), folder.blobs.__contains__)
    found = BestRound(evaluation=best, patches=patches)
    # A snapshot may arrive after the score, and then makes the way shorter.
    return min(known, found, key=_bytes_to) if known and known.evaluation.commit == best.commit else found


def _bytes_to(best: BestRound) -> float:
    return inf if best.patches is None else sum(patch.size for patch in best.patches)
