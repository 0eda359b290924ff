"""The organiser's commands. Each leaves a signed order in the state folder, for its bootstrap to send out."""

import re
import shlex
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from pulse_swarm.atomic import require_vacant
from pulse_swarm.cli.options import new_app
from pulse_swarm.cli.process import cleaning_up_on_stop
from pulse_swarm.errors import UserError
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.identity import PEER_ID_PATTERN
from pulse_swarm.protocol.messages import Action, Order
from pulse_swarm.protocol.orders import State
from pulse_swarm.protocol.wire import Signed
from pulse_swarm.store.backup import back_up
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.swarm.admin import Organiser

POLL_SECONDS = 0.1
QUIET_SECONDS = 5.0
WAIT_GRACE_PERIODS = 6  # longer than a bootstrap takes to catch up, or waits for its trainers to agree

_STILL_WAITING = "Waiting for the bootstrap to hear from its trainers. Ctrl-C leaves the order in place."

app = new_app()

Peer = Annotated[str, typer.Argument(metavar="PEER_ID")]
StateDir = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Of the bootstrap that was started with --run. Default: ./bootstrap.")
]


@app.command()
def admit(peer: Peer, state_dir: StateDir = None) -> None:
    """Let a peer train, or join a private run. This also lifts a ban."""
    peer, admin = _peer_id(peer), AdminClient(state_dir)
    if peer in admin.chain.orders.admitted and not admin.folder.is_restored:
        print(f"{peer} is admitted already.")
        return
    admin.send(admin.organiser.post(admin.chain.orders, "admit", peer))
    admin.report(f"Admitted {peer}.")


@app.command()
def ban(peer: Peer, state_dir: StateDir = None) -> None:
    """Shut a peer out. What it has contributed so far stays, unless you roll back."""
    peer, admin = _peer_id(peer), AdminClient(state_dir)
    orders = admin.chain.orders
    if peer == admin.folder.key().peer_id:
        raise UserError(f"{peer} is this run's own bootstrap. Give the id of the node to ban.")
    if peer in orders.banned and not admin.folder.is_restored:
        print(f"{peer} is banned already.")
        return
    admin.send(admin.organiser.post(orders, "ban", peer, admin.head))
    lines = [f"Banned {peer}."]
    if admin.is_sent and (anchor := admin.chain.orders.anchor or "") in admin.chain:
        lines[0] += f" Any round after round {admin.chain[anchor].round} that it has a part in is undone."
    if orders.is_open:
        lines.append("The run is open, so it can come back under a new identity.")
    elif admin.folder.is_restored:
        lines.append("The bootstrap then prints the invite that holds.")
    elif peer in orders.admitted:
        invite = admin.organiser.invite(admin.chain.orders)
        lines.append(f"The old invite no longer works. The new one is: --invite {invite}")
    admin.report("\n".join(lines))


@app.command()
def pause(state_dir: StateDir = None) -> None:
    """Have the trainers wait until you resume."""
    _set_state(state_dir, "pause", "paused", "The run is paused{where}. `pulse-swarm resume` continues it.")


@app.command()
def resume(state_dir: StateDir = None) -> None:
    """Go on after a pause or a stop."""
    _set_state(state_dir, "resume", "running", "The run goes on. Nodes that have exited need to be started again.")


@app.command()
def stop(state_dir: StateDir = None) -> None:
    """End the run at its latest final round. Nodes finish and exit."""
    _set_state(state_dir, "stop", "stopped", "The run is stopped{where}. Its model can still be exported.")


@app.command()
def rollback(round_number: Annotated[int, typer.Argument(metavar="ROUND", min=0)], state_dir: StateDir = None) -> None:
    """Undo the rounds after ROUND, and go on from there."""
    admin = AdminClient(state_dir)
    head = admin.head
    admin.send(admin.organiser.roll_back(admin.chain, head, round_number))
    admin.report(f"The run goes back from round {head.round} to round {round_number}.")


@app.command()
def backup(
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write.")], state_dir: StateDir = None
) -> None:
    """Copy all that the run needs, its keys included. The bootstrap may be running."""
    admin = AdminClient(state_dir)
    require_vacant(out, "Pass another --out.")
    with cleaning_up_on_stop():
        copy = back_up(admin.folder, out)
    head = copy.load_head(Chain(admin.organiser.run))
    print(f"Backed up round {head.round} to {out}. Keep it private: its keys command the run.")
    print(f"To restore, with your usual --listen: {shlex.join(['pulse-bootstrap', '--state-dir', str(out)])}")


@app.command()
def recover(state_dir: StateDir = None) -> None:
    """Go on from a backup although the run's trainers are gone. Later rounds are undone, and the invite changes."""
    admin = AdminClient(state_dir)
    if not admin.folder.is_restored:
        print("There is nothing to recover: the bootstrap is not waiting to catch up with the run's trainers.")
        return
    admin.send(admin.organiser.post(admin.chain.orders, "recover", anchor=admin.head))
    admin.report(
        f"The run goes on from round {admin.head.round}, with a new invite that the bootstrap prints. "
        "Give again any ban that came after the backup."
    )


class AdminClient:
    """Gives orders to the organiser's bootstrap through its state folder, and reads back what they led to."""

    def __init__(self, state_dir: Path | None) -> None:
        self._path = state_dir or Path("bootstrap")
        self.is_sent = False
        self._load()

    def send(self, order: Signed[Order]) -> None:
        """Waits for a running bootstrap to issue an order from the outbox, and for a pause or stop to take effect."""
        if not self.folder.is_restored or order.body.action == "recover":
            self.is_sent = self._wait_until(lambda: order not in self.folder.outbox())
        self._load()
        if self.is_sent and order.body.action in ("pause", "stop"):
            halt = self.chain.orders.halt
            self._wait_until(lambda: (finality := self.folder.finality()) and finality.body.halt >= halt)
            self._load()

    def report(self, text: str) -> None:
        print(text)
        if self.is_sent:
            return
        if not self.folder.is_in_use():
            print("The bootstrap is not running. The order goes out when it starts.")
        else:
            print("The bootstrap is catching up with the run's peers. The order goes out when it has.")

    def _load(self) -> None:
        self.folder = StateFolder(self._path)
        self.organiser = Organiser(self.folder)
        self.chain = Chain(self.organiser.run)
        self.head = self.folder.load_head(self.chain)

    def _wait_until(self, condition: Callable[[], object]) -> bool:
        began, grace = time.monotonic(), self.organiser.run.body.settings.swarm.grace_seconds
        has_said = False
        while not condition():
            if not self.folder.is_in_use() or (waited := time.monotonic() - began) > WAIT_GRACE_PERIODS * grace:
                return False
            if waited > QUIET_SECONDS and not has_said:
                has_said = True
                print(_STILL_WAITING, flush=True)
            time.sleep(POLL_SECONDS)
        return True


def _set_state(state_dir: Path | None, action: Action, state: State, done: str) -> None:
    admin = AdminClient(state_dir)
    if admin.chain.orders.state == state and not admin.folder.is_restored:
        print(f"The run is {state} already.")
        return
    admin.send(admin.organiser.post(admin.chain.orders, action))
    final = admin.chain.final
    where = f" at round {final.round}, with weights hash {final.weights_hash}" if admin.chain.has_halted else ""
    admin.report(done.format(where=where))


def _peer_id(text: str) -> str:
    if not re.fullmatch(PEER_ID_PATTERN, text.strip()):
        raise UserError(f"{text!r} is not a peer id. Copy the whole one that the node prints: it starts with 12D3KooW.")
    return text.strip()
