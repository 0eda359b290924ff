"""The organiser's commands. Each leaves a signed order in the state folder, for its bootstrap to send out."""

import re
from pathlib import Path
from typing import Annotated

import typer

from pulse_swarm.cli.options import new_app
from pulse_swarm.errors import UserError
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.identity import PEER_ID_PATTERN
from pulse_swarm.protocol.messages import Action
from pulse_swarm.protocol.orders import State
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.swarm.organiser import Organiser

app = new_app()

Peer = Annotated[str, typer.Argument(metavar="PEER_ID")]
StateDir = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Of the bootstrap that was started with --run. Default: ./bootstrap.")
]


@app.command()
def admit(peer: Peer, state_dir: StateDir = None) -> None:
    """Let a peer train, or join a private run. This also lifts a ban."""
    peer, desk = _peer_id(peer), _Desk(state_dir)
    if peer in desk.chain.orders.admitted:
        print(f"{peer} is admitted already.")
        return
    desk.organiser.give(desk.chain.orders, "admit", peer)
    desk.report(f"Admitted {peer}.")


@app.command()
def ban(peer: Peer, state_dir: StateDir = None) -> None:
    """Shut a peer out. What it has contributed so far stays, unless you roll back."""
    peer, desk = _peer_id(peer), _Desk(state_dir)
    orders = desk.chain.orders
    if peer == desk.folder.key().peer_id:
        raise UserError(f"{peer} is this run's own bootstrap. Give the id of the node to ban.")
    if peer in orders.banned:
        print(f"{peer} is banned already.")
        return
    after = orders.merged([desk.organiser.ban(desk.chain, desk.head, peer)])
    lines = [f"Banned {peer}. Any round after round {desk.head.round} that it has a part in is undone."]
    if orders.is_open:
        lines.append("The run is open, so it can come back under a new identity.")
    elif peer in orders.admitted:
        lines.append(f"The old invite no longer works. The new one is: --invite {desk.organiser.invite(after)}")
    desk.report("\n".join(lines))


@app.command()
def pause(state_dir: StateDir = None) -> None:
    """Have the trainers wait until you resume."""
    _set_state(state_dir, "pause", "paused", "The run is paused. `pulse-swarm resume` continues it.")


@app.command()
def resume(state_dir: StateDir = None) -> None:
    """Go on after a pause or a stop."""
    _set_state(state_dir, "resume", "running", "The run goes on. Nodes that have exited need to be started again.")


@app.command()
def stop(state_dir: StateDir = None) -> None:
    """End the run at its latest round. Nodes finish and exit."""
    _set_state(state_dir, "stop", "stopped", "The run is stopped. Its model can still be exported.")


@app.command()
def rollback(round_number: Annotated[int, typer.Argument(metavar="ROUND", min=0)], state_dir: StateDir = None) -> None:
    """Undo the rounds after ROUND, and go on from there."""
    desk = _Desk(state_dir)
    desk.organiser.roll_back(desk.chain, desk.head, round_number)
    desk.report(f"The run goes back from round {desk.head.round} to round {round_number}.")


class _Desk:
    def __init__(self, state_dir: Path | None) -> None:
        self.folder = StateFolder(state_dir or Path("bootstrap"))
        self.organiser = Organiser(self.folder)
        self.chain = Chain(self.organiser.run)
        self.head = self.folder.load_head(self.chain)

    def report(self, text: str) -> None:
        print(text)
        if not self.folder.is_in_use():
            print("The bootstrap is not running. The order goes out when it starts.")


def _set_state(state_dir: Path | None, action: Action, state: State, done: str) -> None:
    desk = _Desk(state_dir)
    if desk.chain.orders.state == state:
        print(f"The run is {state} already.")
        return
    desk.organiser.give(desk.chain.orders, action)
    desk.report(done)


def _peer_id(text: str) -> str:
    if not re.fullmatch(PEER_ID_PATTERN, text.strip()):
        raise UserError(f"{text!r} is not a peer id. Copy the whole one that the node prints: it starts with 12D3KooW.")
    return text.strip()
