"""What only the holder of a run's key can do: sign orders and finalities, and make invites."""

import hmac

import base58
from blake3 import blake3

from pulse_swarm.errors import UserError
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.header import CommitHeader
from pulse_swarm.protocol.manifest import Manifest
from pulse_swarm.protocol.messages import Action, Finality, Order
from pulse_swarm.protocol.orders import MAX_ORDERS, OrderLog
from pulse_swarm.protocol.wire import Signed, sign
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.store.index import blobs_to, kept_rounds, load_snapshots

TOKEN_BYTES = 16
MAX_AMENDMENT_BYTES = 256 << 10


class Organiser:
    """Signs with the run's key. A command posts an order in the folder's outbox, and the bootstrap issues it."""

    def __init__(self, folder: StateFolder) -> None:
        run = folder.run()
        if run is None or not folder.has_key("organiser") or folder.key("organiser").peer_id != run.author:
            raise UserError(
                f"{folder.path} does not hold the key of a run. "
                "Give the --state-dir of the pulse-bootstrap that was started with --run."
            )
        self.run = run
        self._folder = folder
        self._key = folder.key("organiser")

    def post(
        self,
        orders: OrderLog,
        action: Action,
        peer: str | None = None,
        anchor: CommitHeader | None = None,
        manifest: Manifest | None = None,
    ) -> Signed[Order]:
        """Puts an order in the outbox. Its number is provisional until the bootstrap issues it."""
        order = self._sign(orders, action, peer, anchor.id if anchor else None, manifest)
        if len(order.raw) > MAX_AMENDMENT_BYTES:
            raise UserError(f"The settings take over {MAX_AMENDMENT_BYTES >> 10} KiB. Move long text into the data.")
        self._folder.post(order)
        return order

    def issue(
        self,
        orders: OrderLog,
        action: Action,
        peer: str | None = None,
        anchor: str | None = None,
        manifest: Manifest | None = None,
    ) -> Signed[Order]:
        """Gives an order its final number, and stores it."""
        order = self._sign(orders, action, peer, anchor, manifest)
        self._folder.save_orders(order)
        return order

    def finalise(
        self, orders: OrderLog, header: CommitHeader, halt: int, wanted_rounds: tuple[int, ...] = ()
    ) -> Signed[Finality]:
        bootstrap = self._folder.key().peer_id
        body = Finality(
            run=self.run.id,
            epoch=orders.epoch,
            position=header.position,
            bootstrap=bootstrap,
            halt=halt,
            wanted_rounds=wanted_rounds,
        )
        return sign(self._key, body)

    def roll_back(self, chain: Chain, head: CommitHeader, round_number: int) -> Signed[Order]:
        if round_number > head.round:
            raise UserError(f"There is no round {round_number} yet: the run is at round {head.round}.")
        if not self._keeps(anchor := chain.ancestor_at(head, round_number)):
            kept = kept_rounds(self._folder, chain, head, "trainer")
            raise UserError(f"Round {round_number} has been pruned. These rounds are kept: {kept}.")
        return self.post(chain.orders, "rollback", anchor=anchor)

    def invite(self, orders: OrderLog) -> str:
        """Returns the invite. It changes when an admitted peer is banned, which could otherwise use a new identity."""
        edition = f"{orders.bans_of_admitted}:{orders.recovery}" if orders.recovery else orders.bans_of_admitted
        secret = self._key.key_file() + f"{self.run.id}:{edition}".encode()
        return base58.b58encode(blake3(secret, derive_key_context="pulse-swarm invite v1").digest(TOKEN_BYTES)).decode()

    def is_invited(self, orders: OrderLog, peer: str, proof: str) -> bool:
        return hmac.compare_digest(proof, proof_of(self.invite(orders), peer))

    def _sign(
        self, orders: OrderLog, action: Action, peer: str | None, anchor: str | None, manifest: Manifest | None
    ) -> Signed[Order]:
        if len(orders.log) >= MAX_ORDERS:
            raise UserError(f"This run has had the most orders that one can, {MAX_ORDERS}. Export it, and start anew.")
        # Peers may have orders whose files are damaged here, or that came after a backup. This one must follow them.
        epoch = finality.body.epoch if (finality := self._folder.finality()) else 0
        number = max(orders.log[-1].body.number if orders.log else 0, self._folder.count_orders(), epoch) + 1
        number += MAX_ORDERS if action == "recover" else 0
        body = Order(run=self.run.id, number=number, action=action, peer=peer, anchor=anchor, manifest=manifest)
        return sign(self._key, body)

    def _keeps(self, header: CommitHeader) -> bool:
        """Returns whether this folder alone could bring a new trainer to a commit."""
        return all(blob in self._folder.blobs for blob in blobs_to(header, load_snapshots(self._folder), "trainer"))


def proof_of(invite: str, peer: str) -> str:
    """Returns what a peer sends in place of the invite, so that a bootstrap that forwards it learns nothing."""
    claim = f"{invite.strip()}:{peer}".encode(errors="replace")
    return blake3(claim, derive_key_context="pulse-swarm invite proof v1").hexdigest()
