"""What the page is sent, in sections. None grows with the swarm or the run: the server sorts, pages and thins out."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal

from cachetools import FIFOCache
from pydantic import Field

from pulse_swarm.monitor.dashboard.curves import curves
from pulse_swarm.monitor.dashboard.names import name_order, short_names
from pulse_swarm.monitor.dashboard.peers import ROLE_ORDER, link_rows, peer_rows
from pulse_swarm.monitor.dashboard.progress import progress_of
from pulse_swarm.monitor.dashboard.scene import Json, Scene
from pulse_swarm.monitor.dashboard.state import applicant_rows, round_row, run_facts, score_row, standing
from pulse_swarm.protocol.header import CommitHeader
from pulse_swarm.schema import Count, Frozen, Label

PEERS_PER_PAGE = 15
ROUNDS_SHOWN = 8
NAMES_SHOWN = 2
ON_MAP = {"bootstrap": 4, "trainer": 12, "rollout": 24}  # the rest are dots without links
LINKS_ON_MAP = 60
LETTERS_ON_MAP = 16
REMEMBERED_CURVES = 4

Column = Literal[
    "name", "role", "device", "version", "lag", "sync", "samples", "samples_per_second",
    "accepted", "stale", "rejected", "activity",
]  # fmt: skip


class View(Frozen):
    """What a reader has chosen to see."""

    sort: Column = "role"
    descending: bool = False
    search: Label = ""
    page: Count = 0
    last: Annotated[int, Field(ge=1)] | None = None
    """Rounds in the charts."""


class Page:
    def __init__(self) -> None:
        self._curves = FIFOCache[tuple[int, int | None], Json](REMEMBERED_CURVES)

    def sections(self, scene: Scene, view: View) -> Json:
        chronicle, peers = scene.chronicle, peer_rows(scene)
        if (key := (chronicle.edition, view.last)) not in self._curves:
            self._curves[key] = curves(chronicle, view.last)
        return {
            "run": run_facts(chronicle) | _terms(scene),
            "summary": standing(scene) | _summary(scene, peers),
            "curves": self._curves[key],
            "rounds": [_round(scene, link) for link in reversed(chronicle.latest(ROUNDS_SHOWN))],
            "next": _next_round(scene),
            "map": _map(scene, peers),
            "peers": _table(peers, view),
            "applicants": applicant_rows(scene),
            "examples": _examples(scene),
            "events": scene.news,
        }


def _terms(scene: Scene) -> Json:
    chronicle = scene.chronicle
    return {
        "entry_point": scene.entry_point,
        "access": chronicle.chain.orders.access,
        "has_code": chronicle.manifest.code_hash is not None,
        "has_held_out": chronicle.manifest.settings.task.held_out > 0,
        "base_hash": chronicle.chain.root.weights_hash,
    }


def _examples(scene: Scene) -> Json:
    examples = None if scene.examples is None else [example.model_dump() for example in scene.examples]
    return {"round": max(scene.chronicle.scores, default=None), "examples": examples}


def _summary(scene: Scene, peers: Sequence[Json]) -> Json:
    chronicle, scores = scene.chronicle, scene.chronicle.scores
    me = next(peer for peer in peers if peer["peer_id"] == scene.me)
    return {
        "base_score": score_row(chronicle, scores[0]) if 0 in scores else None,
        "score": score_row(chronicle, scores[max(scores)]) if scores else None,
        "online": {role: len(scene.online(role)) for role in ROLE_ORDER},
        "samples_per_second": round(sum(p["samples_per_second"] or 0 for p in peers if p["role"] == "trainer"), 1),
        "me": {field: me[field] for field in ("name", "role", "samples", "work")},
        "accepted_of_role": sum(peer["work"]["accepted"] for peer in peers if peer["role"] == me["role"]),
    }


def _named(scene: Scene, peers: Sequence[str]) -> Json:
    return {"names": sorted(map(scene.name_of, peers), key=name_order)[:NAMES_SHOWN], "count": len(peers)}


def _round(scene: Scene, link: CommitHeader) -> Json:
    return round_row(scene.chronicle, link) | {"contributors": _named(scene, link.contributors)}


def _next_round(scene: Scene) -> Json | None:
    if progress_of(scene) not in ("training", "overdue"):
        return None
    trainers = {part: _named(scene, getattr(scene.under_way, part)) for part in ("contributed", "awaited")}
    return {"round": scene.chronicle.head.round + 1, "seconds": int(scene.head_seconds), **trainers}


def _map(scene: Scene, peers: Sequence[Json]) -> Json:
    """Links name their ends by place in `nodes`. `crowd` has the role's initial for each other peer that is online."""
    drawn: list[Json] = []
    for role, most in ON_MAP.items():
        of_role = [peer for peer in peers if peer["role"] == role]
        chosen = sorted(of_role, key=lambda peer: (peer["peer_id"] != scene.me, not peer["online"]))[:most]
        drawn += [peer for peer in of_role if any(peer is each for each in chosen)]
    places = {peer["peer_id"]: place for place, peer in enumerate(drawn)}
    labels = short_names({peer["peer_id"]: peer["name"] for peer in drawn}, LETTERS_ON_MAP)
    links = link_rows(scene)
    pairs: dict[frozenset[str], Json] = {}  # each in its busier direction
    for link in sorted(links, key=lambda link: -link["bytes_per_second"]):
        if link["from"] in places and link["to"] in places and len(pairs) < LINKS_ON_MAP:
            ends = {"from": places[link["from"]], "to": places[link["to"]]}
            pairs.setdefault(frozenset((link["from"], link["to"])), link | ends)
    return {
        "nodes": [
            {field: peer[field] for field in ("name", "role", "online", "agrees")} | {"label": labels[peer["peer_id"]]}
            for peer in drawn
        ],
        "me": places[scene.me],
        "links": sorted(pairs.values(), key=lambda link: sorted((link["from"], link["to"]))),
        "crowd": "".join(peer["role"][0] for peer in peers if peer["online"] and peer["peer_id"] not in places),
        "bytes_per_second": sum(link["bytes_per_second"] for link in links),
    }


def _table(peers: Sequence[Json], view: View) -> Json:
    """Peers that have no value in the column come last, either way."""
    wanted, value = view.search.strip().casefold(), _value_in(view.sort)
    found = [peer for peer in peers if any(wanted in peer[field].casefold() for field in ("name", "peer_id", "role"))]
    rows = sorted((peer for peer in found if value(peer) is not None), key=value, reverse=view.descending)
    rows += [peer for peer in found if value(peer) is None]
    page = min(view.page, max(0, len(rows) - 1) // PEERS_PER_PAGE)
    first = page * PEERS_PER_PAGE
    return {"rows": rows[first : first + PEERS_PER_PAGE], "page": page, "first": first, "count": len(rows)}


def _value_in(column: Column) -> Callable[[Json], Any]:
    match column:
        case "role":
            return lambda peer: (ROLE_ORDER[peer["role"]], not peer["online"])
        case "accepted" | "stale" | "rejected":
            return lambda peer: peer["work"][column]
        case "name":
            return lambda peer: name_order(peer["name"])
    return lambda peer: peer[column]
