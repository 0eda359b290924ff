"""The demo's swarm on slow links: a bootstrap on a server, and each node in a home of its own behind a strict NAT.

Run with --tiny to try the set-up. It needs what `make lab` needs.
"""

import math
import os
import site
import sys
import tempfile
import time
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

site.addsitedir(str(Path(__file__).parents[1] / "tests"))

import records
from lab.sites import Home, Server, seal
from lab.wires import Wires

IS_TINY = "--tiny" in sys.argv
# Bits a second in each direction of every link, one-way delay, and the settings that are not the demo's.
CASES = {
    "unthrottled": (math.inf, 0.0, {}),
    "slow links": (20e6, 0.05, {}),
    "slow links, no overlap": (20e6, 0.05, {"overlap_above": 1.0}),
}
RUNS, ROUNDS = 3, 6
NODES = "rollout-1", "rollout-2", "trainer-1", "trainer-2"
POLL_SECONDS = 0.2


def measure(case: str, number: int, folder: Path) -> list[dict[str, Any]]:
    """For each round, when the trainers had it, where its time went, and each site's bytes up and down by then."""
    import grpo
    from pulse_swarm.config.new_run import create_run
    from pulse_swarm.config.run_file import RunFile
    from pulse_swarm.protocol.chain import Chain
    from pulse_swarm.store.folder import StateFolder
    from support.processes import Swarm

    rate, delay, changes = CASES[case]
    model = None if IS_TINY else str(grpo.base_model())
    path = create_run(folder, tiny=IS_TINY, model=model, is_open=True, rounds=2 * ROUNDS, min_trainers=2).path
    table = RunFile.load(path).model_dump()
    table["swarm"] |= changes
    table["task"]["held_out"] = 0
    path.write_text(RunFile.model_validate(table).to_toml())

    wires = Wires(rate, delay)
    sites = {"bootstrap": Server(f"hub{number}", wires, "192.0.0.129")}
    sites |= {name: Home(f"home{number}{n}", wires, f"192.0.0.{130 + n}") for n, name in enumerate(NODES)}
    wires.start()
    with Swarm(folder, None) as swarm:
        bootstrap = swarm.bootstrap(
            "bootstrap", "--listen", "/ip4/0.0.0.0/tcp/31337", wrapper=sites["bootstrap"].inside
        )
        address, state, nodes = bootstrap.address, StateFolder(bootstrap.folder), []
        for name in NODES:
            with StateFolder.claim(folder / name) as own:
                for blob in state.run().body.model_files.values():  # the one-off download is not what is measured
                    os.link(state.blobs.path(blob), own.blobs.path(blob))
            nodes.append(swarm.node(name, address, "--skip-checks", wrapper=sites[name].inside))

        marks = []
        for reached in range(ROUNDS + 1):
            while not all(any(e["round"] >= reached for e in trainer.events("synced")) for trainer in nodes[2:]):
                assert all(node.popen.poll() in (None, 0) for node in nodes), [node.output for node in nodes]
                time.sleep(POLL_SECONDS)
            traffic = {name: [site.link.up.bytes, site.link.down.bytes] for name, site in sites.items()}
            marks.append({"round": reached, "time": time.time(), "bytes": traffic})
            print(case, marks[-1], flush=True)
        assert not any(node.events("rejected") or node.events("fork") for node in nodes)
        trainer = StateFolder(nodes[2].folder)
        chain = Chain(trainer.run())
        for header in chain.between(chain.root, trainer.load_head(chain))[:ROUNDS]:
            spent = {phase: round(seconds, 2) for phase, seconds in header.stats.phases._asdict().items()}
            marks[header.round] |= {"steps": header.stats.steps / len(header.contributors), "seconds": spent}
    return [mark | {"time": round(mark["time"] - marks[0]["time"], 1)} for mark in marks]


def main() -> None:
    results: dict[str, list[Any]] = {case: [] for case in CASES}
    for number, (run, case) in enumerate(product(range(RUNS), CASES)):  # the cases take turns
        with tempfile.TemporaryDirectory(prefix="pulse-links-") as scratch:
            measuring = partial(measure, case, number, Path(scratch))
            results[case].append(measuring() if IS_TINY else records.once(f"links-{case}-{run}", measuring))
    if not IS_TINY:
        records.save("links", results)


if __name__ == "__main__":
    if not IS_TINY and not (records.CACHE / "base").exists():  # nothing can be downloaded once the lab is sealed
        import grpo

        grpo.base_model()
    seal()
    main()
