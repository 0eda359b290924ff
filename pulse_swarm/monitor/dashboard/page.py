"""The page's data, in sections. None grows with the swarm or the run: the server sorts, pages and averages."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Annotated, Any, Literal

from pydantic import Field

from pulse_swarm.monitor.dashboard import state
from pulse_swarm.monitor.dashboard.timeseries import Json, Timeseries, curves
from pulse_swarm.monitor.dashboard.view import ID_LETTERS, SwarmView, name_sort_key
from pulse_swarm.protocol.group_records import GroupFilter
from pulse_swarm.schema import Count, Frozen, Label

PEERS_PER_PAGE = 15
ROUNDS_SHOWN = 8
NAMES_SHOWN = 2
ON_MAP = {"bootstrap": 4, "trainer": 12, "rollout": 24}  # the rest are dots without links
LINKS_ON_MAP = 60
LETTERS_ON_MAP = 16
CACHED_CURVES = 4

SortColumn = Literal[
    "name", "role", "device", "version", "lag", "sync", "samples", "samples_per_second",
    "accepted", "stale", "rejected", "activity",
]  # fmt: skip


class PageQuery(Frozen):
    """What a reader has chosen to see: the peers' sorting, filter and page, the charts' `last` rounds, a metric."""

    sort: SortColumn = "role"
    descending: bool = False
    search: Label = ""
    page: Count = 0
    last: Annotated[int, Field(ge=1)] | None = None
    metric: Label = ""
    sample_round: Count | None = None
    min_reward: float | None = None
    max_reward: float | None = None
    sample: Count | None = None
    """The number of the training group to show, in place of the latest that matches."""


def page_sections(view: SwarmView, query: PageQuery) -> Json:
    series, peers = view.series, state.peer_rows(view)
    examples = None if view.examples is None else [example.model_dump() for example in view.examples]
    return {
        "run": state.run_facts(series) | {"entry_point": view.entry_point} | _join_terms(series),
        "summary": state.run_status(view) | _summary(view, peers),
        "curves": _cached_curves(series, (series.version, series.chain.orders.config), query.last, query.metric),
        "rounds": [
            state.round_row(series, header) | {"contributors": _named(view, header.contributors)}
            for header in reversed(series.latest(ROUNDS_SHOWN))
        ],
        "next": _next_round(view),
        "map": _map(view, peers),
        "peers": _peer_table(peers, query),
        "applicants": state.applicant_rows(view),
        "examples": {"round": max(series.scores, default=None), "examples": examples},
        "samples": _training_group(view, query),
        "events": view.events,
    }


def short_names(names: Mapping[str, str], letters: int) -> dict[str, str]:
    """Cuts the middle out of long names, given by peer id. Those that then look alike get the end of the id instead."""
    start = (letters - 1) // 2
    cut = {
        peer: name if len(name) <= letters else f"{name[:start]}…{name[start + 1 - letters :]}"
        for peer, name in names.items()
    }
    counts = Counter(cut.values())
    return {
        peer: name if counts[name] == 1 else f"{names[peer][: letters - ID_LETTERS - 1]}…{peer[-ID_LETTERS:]}"
        for peer, name in cut.items()
    }


@lru_cache(CACHED_CURVES)
def _cached_curves(series: Timeseries, _version: object, last: int | None, metric: str) -> Json:
    return curves(series, last, metric)


def _join_terms(series: Timeseries) -> Json:
    return {
        "access": series.chain.orders.access,
        "has_code": series.manifest.code_hash is not None,
        "has_held_out": series.settings.task.held_out > 0,
        "base_hash": series.chain.root.weights_hash,
    }


def _summary(view: SwarmView, peers: Sequence[Json]) -> Json:
    series, scores = view.series, view.series.comparable_scores
    me = next(peer for peer in peers if peer["peer_id"] == view.me)
    return {
        "base_score": state.score_row(series, scores[0]) if scores else None,
        "score": state.score_row(series, scores[-1]) if scores else None,
        "online": {role: len(view.online(role)) for role in state.ROLE_RANK},
        "samples_per_second": round(sum(p["samples_per_second"] or 0 for p in peers if p["role"] == "trainer"), 1),
        "me": {field: me[field] for field in ("name", "role", "samples", "work")},
        "accepted_of_role": sum(peer["work"]["accepted"] for peer in peers if peer["role"] == me["role"]),
    }


def _training_group(view: SwarmView, query: PageQuery) -> Json | None:
    """Returns one of the groups that match, with the numbers of its neighbours among them."""
    if view.groups is None:
        return None
    wanted = GroupFilter(round=query.sample_round, min_reward=query.min_reward, max_reward=query.max_reward)
    if not (groups := {number: group for number, group in view.groups if wanted.matches(group)}):
        return {"group": None}
    number = query.sample if query.sample is not None and query.sample in groups else max(groups)
    return {
        "group": groups[number].model_dump(),
        "number": number,
        "is_held": number == query.sample,
        "older": max((each for each in groups if each < number), default=None),
        "newer": min((each for each in groups if each > number), default=None),
    }


def _named(view: SwarmView, peers: Sequence[str]) -> Json:
    return {"names": sorted(map(view.name_of, peers), key=name_sort_key)[:NAMES_SHOWN], "count": len(peers)}


def _next_round(view: SwarmView) -> Json | None:
    if view.progress not in ("training", "overdue"):
        return None
    trainers = {part: _named(view, getattr(view.next_round, part)) for part in ("contributed", "awaited")}
    return {"round": view.series.head.round + 1, "seconds": int(view.head_seconds), **trainers}


def _map(view: SwarmView, peers: Sequence[Json]) -> Json:
    """Returns the network map. Links name their ends by index in `nodes`. `crowd` has the other peers' roles."""
    drawn: list[Json] = []
    for role, most in ON_MAP.items():
        of_role = [peer for peer in peers if peer["role"] == role]
        chosen = sorted(of_role, key=lambda peer: (peer["peer_id"] != view.me, not peer["online"]))[:most]
        drawn += [peer for peer in of_role if any(peer is each for each in chosen)]
    places = {peer["peer_id"]: place for place, peer in enumerate(drawn)}
    labels = short_names({peer["peer_id"]: peer["name"] for peer in drawn}, LETTERS_ON_MAP)
    links = state.link_rows(view)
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
        "me": places[view.me],
        "links": sorted(pairs.values(), key=lambda link: sorted((link["from"], link["to"]))),
        "crowd": "".join(peer["role"][0] for peer in peers if peer["online"] and peer["peer_id"] not in places),
        "bytes_per_second": sum(link["bytes_per_second"] for link in links),
    }


def _peer_table(peers: Sequence[Json], query: PageQuery) -> Json:
    """Returns one page of the peers that match. Those with no value in the sort column come last in both directions."""
    wanted, value = query.search.strip().casefold(), _sort_key(query.sort)
    found = [peer for peer in peers if any(wanted in peer[field].casefold() for field in ("name", "peer_id", "role"))]
    rows = sorted((peer for peer in found if value(peer) is not None), key=value, reverse=query.descending)
    rows += [peer for peer in found if value(peer) is None]
    page = min(query.page, max(0, len(rows) - 1) // PEERS_PER_PAGE)
    first = page * PEERS_PER_PAGE
    return {"rows": rows[first : first + PEERS_PER_PAGE], "page": page, "first": first, "count": len(rows)}


def _sort_key(column: SortColumn) -> Callable[[Json], Any]:
    match column:
        case "role":
            return lambda peer: (state.ROLE_RANK[peer["role"]], not peer["online"])
        case "accepted" | "stale" | "rejected":
            return lambda peer: peer["work"][column]
        case "name":
            return lambda peer: name_sort_key(peer["name"])
    return lambda peer: peer[column]
