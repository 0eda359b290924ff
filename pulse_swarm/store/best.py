"""The round with the best held-out score, and the patches that lead to it."""

from collections.abc import Collection, Iterable
from math import inf

from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.link import Link
from pulse_swarm.protocol.messages import BestRound, Evaluation
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.store.snapshots import load_snapshots, patches_to

RECORDS = "best", "best-final"
"""Of a folder's whole history, and of its final rounds."""


def load_best(folder: StateFolder) -> dict[str, BestRound]:
    """Returns the stored best rounds, by the name of their record."""
    return {name: best for name in RECORDS if (best := folder.record(name, BestRound))}


def best_score(chain: Chain, head: Link, scores: Iterable[Evaluation]) -> Evaluation | None:
    """Returns the best on the history of `head`, of these and those in its commits. The earlier round wins a tie."""
    ranked = sorted(filter(None, (head.scoreboard.best, *scores)), key=lambda score: (-score.score, score.round))
    return next((s for s in ranked if chain.leads_to(s.commit, head) and chain[s.commit].round == s.round), None)


def find_best(
    folder: StateFolder, chain: Chain, head: Link, known: Collection[BestRound], heard: Iterable[Evaluation] = ()
) -> BestRound | None:
    """Returns the best round on the history of `head`. `heard` has scores that no commit carries yet."""
    score = best_score(chain, head, [*(best.evaluation for best in known), *heard])
    if score is None:
        return None
    patches = patches_to(chain[score.commit], load_snapshots(folder), folder.blobs.__contains__)
    # A snapshot may arrive after the score, and then makes the way shorter.
    ways = [best for best in known if best.evaluation.commit == score.commit]
    return min([*ways, BestRound(evaluation=score, patches=patches)], key=_bytes_to)


def _bytes_to(best: BestRound) -> float:
    return inf if best.patches is None else sum(patch.size for patch in best.patches)
