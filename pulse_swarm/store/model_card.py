"""The README.md of an exported model: its run's settings, scores and contributors."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping

import tomlkit

from pulse_swarm.protocol.amendments import changes_between
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.credit import Credits
from pulse_swarm.protocol.header import CommitHeader
from pulse_swarm.protocol.messages import Evaluation

MAX_ROWS = 200


def export_texts(
    chain: Chain, header: CommitHeader, scores: Iterable[Evaluation], names: Mapping[str, str]
) -> dict[str, str]:
    """Returns the files that an export has besides the base model's: its card, and any chat template of the run's."""
    template = chain.orders.manifests.get(header.config, chain.run.body).settings.task.chat_template
    return {"README.md": model_card(chain, header, scores, names)} | (
        {"chat_template.jinja": template} if template else {}
    )


def model_card(chain: Chain, header: CommitHeader, scores: Iterable[Evaluation], names: Mapping[str, str]) -> str:
    """Returns the card of a round. `scores` has those that no commit carries, and `names` the peers' by their ids."""
    manifest = chain.orders.manifests.get(header.config, chain.run.body)
    base, settings = manifest.model_name.partition("@")[0], manifest.settings.model_dump(exclude_none=True)
    del settings["task"]["chat_template"], settings["task"]["allowed_hosts"]  # a card is apt to be published
    if manifest.settings.private:
        del settings["task"]["system_prompt"]
    history = chain.between(chain.root, header)
    toml = tomlkit.dumps(settings).strip()
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", toml))])
    lines = [
        "---",
        *[f"base_model: {json.dumps(base)}"] * ("/" in base),  # the Hub accepts only its own ids
        *("library_name: transformers", "tags: [pulse-swarm, grpo]", "---", ""),
        f"# {_code(manifest.settings.name)}, round {header.round}",
        "",
        f"{_code(manifest.model_name)} after {header.work:,} GRPO steps on "
        f"{sum(each.stats.samples for each in history):,} samples, trained with pulse-swarm.",
        "",
        f"- Run: `{chain.run.id}`",
        f"- Weights hash: `{header.weights_hash}`",
        *_section("Held-out scores", _score_table(chain, header, scores)),
        *_section("Amendments", _amendments(chain, history)),
        *_section("Contributors", _contributor_table(chain, header, names)),
        *_section("Settings", [f"{fence}toml", toml, fence]),
    ]
    return "\n".join([*lines, ""])


def _section(title: str, lines: Iterable[str]) -> list[str]:
    return ["", f"## {title}", "", *body] if (body := list(lines)) else []


def _score_table(chain: Chain, header: CommitHeader, uncommitted: Iterable[Evaluation]) -> Iterator[str]:
    history = {each.id: each for each in chain.ancestry(header)}
    committed = (score for commit in chain.commits() for score in chain[commit.id].stats.evaluations)
    scores = {history[s.commit]: s for s in (*uncommitted, *committed) if s.commit in history}
    if not (scored := sorted(scores, key=lambda each: each.round)):
        return
    yield from ("| Round | Score | Prompts |", "|---|---|---|")
    for each in scored[:1] + scored[1:][-MAX_ROWS:]:
        mark = " \\*" if each.scoring != header.scoring else ""
        yield f"| {each.round} | {scores[each].score:.3f}{mark} | {scores[each].prompts} |"
    if any(each.scoring != header.scoring for each in scored):
        yield from ("", "\\* Under other rewards, sampling or held-out prompts, and so not comparable.")


def _amendments(chain: Chain, history: Iterable[CommitHeader]) -> Iterator[str]:
    for header in history:
        if header.parent and header.config != header.parent.config:
            old, new = (chain.orders.manifests.get(each.config) for each in (header.parent, header))
            changes = changes_between(old, new) if old and new else []
            named = (f"{c.name} = {c.new}" if isinstance(c.new, int | float) else c.name for c in changes)
            yield f"- From round {header.round}: {', '.join(map(_code, named)) or 'other settings'}"


def _contributor_table(chain: Chain, header: CommitHeader, names: Mapping[str, str]) -> Iterator[str]:
    (credits := Credits(chain)).follow(header)
    ranked = sorted(credits.by_peer.items(), key=lambda item: (-item[1].samples["accepted"], item[0]))
    if not (peers := [(peer, credit) for peer, credit in ranked if credit.rounds or credit.samples["accepted"]]):
        return
    yield from ("| Peer | Its own name | Role | Samples |", "|---|---|---|---|")
    for peer, credit in peers[:MAX_ROWS]:
        role = "trainer" if credit.rounds else "rollout"
        samples = credit.samples["accepted"] + credit.samples["stale"] * bool(credit.rounds)
        yield f"| `{peer}` | {_code(names.get(peer, ''))} | {role} | {samples:,} |"
    if len(peers) > MAX_ROWS:
        yield from ("", f"And {len(peers) - MAX_ROWS:,} more.")


def _code(text: str) -> str:
    """Returns a code span, in which text from a peer can be no markup."""
    plain = "".join(char if char.isprintable() and char not in "`|<>" else " " for char in text).strip()
    return plain and f"`{plain}`"
