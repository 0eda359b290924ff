"""One version's turn in exchange.py. Usage: exchange_turn.py release|present|overlapped FOLDER RECORDED_STEPS

Two real trainers do all that they do from a round's last step to the next round's first, without a network.
"""

import json
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from typing import Any

VERSION, CHALLENGE, STEPS = sys.argv[1], "5eed" * 16, (2, 2)


class Present:
    def __init__(self, run_file: Path, folder: Any) -> None:
        from pulse_bootstrap.create_run import create_or_resume_run
        from pulse_node.parts import Loader
        from pulse_node.trainer_state import TrainerState
        from pulse_swarm.monitor.events import EventLog

        create_or_resume_run(run_file, folder, EventLog(None))
        self.parts = Loader().load_trainer(folder.run().body, folder, folder.model_folder(folder.run().body))
        self.state, self.blobs = TrainerState(folder.key(), folder.run(), folder, self.parts, time.time), folder.blobs
        self.close = self.parts.environment.close

    def start(self) -> None:
        self.parts.backend.start_from(self.parts.outer.origin)

    def move(self, distances: Any) -> None:
        from pulse_swarm.sync.spans import split_span

        for span in split_span(len(distances)):
            self.parts.backend.shift(span.start, span.stop, distances[span])
        self.state.pending = self.state.pending.model_copy(update={"steps": STEPS[0], "samples": 1})

    def go_ahead(self, contribution: Any) -> None:
        self.state.go_ahead(contribution)
        self.state._has_progress = True

    def reduce(self, shard: int, parts: list[Any]) -> Any:
        return self.state.shared.reduce(shard, parts, STEPS)

    def attest(self) -> Any:
        local_copies = map(self.blobs.read, self.state.sent_log.entries[-1].local_copies)
        return SimpleNamespace(challenge=CHALLENGE, sketches=self.parts.outer.sketches(local_copies, CHALLENGE))

    def check(self, sums: tuple[Any, ...], attestations: tuple[Any, ...], is_proposer: bool) -> None:
        self.state.shared.check_sums(sums, STEPS, attestations)
        if is_proposer:
            self.state.shared.check_own_state()

    def preview(self, sums: tuple[Any, ...]) -> Any:
        return self.state.shared.preview(sums, STEPS)


class Release:
    def __init__(self, run_file: Path, folder: Any) -> None:
        from pulse_bootstrap.founding import found_run
        from pulse_node.engine import Engine
        from pulse_node.learning import Learning
        from pulse_swarm.events import EventLog
        from pulse_swarm.run.draft import Draft

        found_run(Draft.read(run_file), folder, EventLog(None))
        self.learning = Learning(folder.run().body, folder, folder.model_folder(folder.run().body), "cpu", lambda: None)
        self.state, self.blobs = Engine(folder.key(), folder.run(), folder, self.learning, time.time), folder.blobs
        self.start, self.reduce, self.close = self.learning.start_round, self.state.reduce, self.learning.close

    def move(self, distances: Any) -> None:
        self.learning._learner.master += distances
        self.state.tally = self.state.tally.model_copy(update={"steps": STEPS[0], "samples": 1})

    def attest(self) -> Any:
        local_copies = map(self.blobs.read, self.state.ledger.entries[-1].receipts)
        return SimpleNamespace(challenge=CHALLENGE, marks=self.learning.marks(local_copies, CHALLENGE))

    def check(self, sums: tuple[Any, ...], attestations: tuple[Any, ...], is_proposer: bool) -> None:
        self.state.check_sums(sums, len(STEPS), attestations)

    def preview(self, sums: tuple[Any, ...]) -> Any:
        return self.state.preview(sums, sum(STEPS))


def exchange(trainers: list[Any], number: int) -> dict[str, float]:
    """Plays a round from its announcements on. Returns a trainer's CPU seconds in each part, and the blobs' bytes."""
    spent = Counter[str]()

    @contextmanager
    def timing(part: str) -> Iterator[None]:
        began = time.process_time()
        yield
        spent[part] += time.process_time() - began

    def share(holder: Any, blobs: Any) -> None:
        for blob in blobs:
            for trainer in trainers:
                trainer.blobs.put(holder.blobs.read(blob))

    with timing("compress"):
        sent = [trainer.state.contribute(None) for trainer in trainers]
    for trainer, contribution in zip(trainers, sent, strict=True):
        share(trainer, contribution.body.shards)
    sums = []
    for shard, parts in enumerate(zip(*(each.body.shards for each in sent), strict=True)):
        with timing("reduce"):
            sums.append((owner := trainers[shard % len(trainers)]).reduce(shard, list(parts)))
        share(owner, sums[-1:])
    with timing("check"):
        attestations = tuple(SimpleNamespace(body=trainer.attest()) for trainer in trainers)
        for trainer in trainers:
            trainer.check(tuple(sums), attestations, trainer is trainers[0])
    with timing("hashes and patch"):
        one, other = (trainer.preview(tuple(sums)) for trainer in trainers)
    assert one == other
    body = SimpleNamespace(sums=tuple(sums), contributions=sent, outcome=one)
    with timing("apply and restart"):
        for trainer, contribution in zip(trainers, sent, strict=True):
            if VERSION == "overlapped":
                trainer.go_ahead(contribution)
            trainer.state.adopt(SimpleNamespace(id=f"{number:064x}", author=sent[0].author, body=body))
            if VERSION != "overlapped":
                trainer.start()
    sizes = {"contribution": sent[0].body.shards, "sums": sums, "patch": [one.patch]}
    sizes = {name: sum(blob.size for blob in blobs) for name, blobs in sizes.items()}
    return {part: seconds / len(trainers) for part, seconds in spent.items()} | sizes


def main(folder: Path, recorded: Path) -> None:
    if VERSION != "release":
        from pulse_swarm.heap import map_large_tensors

        map_large_tensors()  # as a node does
    from safetensors.torch import load_file

    from pulse_swarm.store.folder import StateFolder

    with ExitStack() as stack:
        folders = [stack.enter_context(StateFolder.claim(folder / f"trainer-{slot}")) for slot in range(len(STEPS))]
        trainers = [(Release if VERSION == "release" else Present)(folder / "run.toml", each) for each in folders]
        for trainer in trainers:
            stack.callback(trainer.close)
            trainer.start()
        rounds = []
        for number in count():
            if not (recorded / f"{number}-0.safetensors").exists():
                break
            for slot, trainer in enumerate(trainers):
                trainer.move(load_file(recorded / f"{number}-{slot}.safetensors")["moved"])
            rounds.append(exchange(trainers, number))
    (folder / "result.json").write_text(json.dumps(rounds))


if __name__ == "__main__":
    main(*map(Path, sys.argv[2:]))
