"""What only the holder of a run's key can do: give orders, and invite."""

import hmac

import base58
from blake3 import blake3

from pulse_swarm.errors import UserError
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.link import Link
from pulse_swarm.protocol.messages import Action, Order
from pulse_swarm.protocol.orders import MAX_ORDERS, Orders
from pulse_swarm.protocol.route import round_blobs, snapshot_blobs
from pulse_swarm.protocol.wire import Signed, sign
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.store.snapshots import leading_to, load_snapshots

TOKEN_BYTES = 16


class Organiser:
    """An order is a file in the state folder. The bootstrap finds it there, now or when it next runs."""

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

    def give(
        self, orders: Orders, action: Action, peer: str | None = None, anchor: Link | None = None
    ) -> Signed[Order]:
        if len(orders.log) >= MAX_ORDERS:
            raise UserError(f"This run has had the most orders that one can, {MAX_ORDERS}. Export it, and start anew.")
        # Damaged files count too: peers may still have those orders, and this one must come after them.
        number = max(orders.log[-1].body.number if orders.log else 0, self._folder.count_orders()) + 1
        body = Order(run=self.run.id, number=number, action=action, peer=peer, anchor=anchor.id if anchor else None)
        order = sign(self._key, body)
        self._folder.save_orders(order)
        return order

    def ban(self, chain: Chain, head: Link, peer: str) -> Signed[Order]:
        """The history so far stays, and it must reach at least as far as the last ban's did."""
        return self.give(chain.orders, "ban", peer, chain.choose([head.id, chain.orders.anchor or head.id]))

    def roll_back(self, chain: Chain, head: Link, round_number: int) -> Signed[Order]:
        if round_number > head.round:
            raise UserError(f"There is no round {round_number} yet: the run is at round {head.round}.")
        if not self._keeps(chain, anchor := chain.ancestor_at(head, round_number)):
            starts = [chain[s.commit] for s in leading_to(head, chain, load_snapshots(self._folder))[-1:]]
            later = "".join(f", as are those from {start.round} on" for start in starts if self._keeps(chain, start))
            raise UserError(f"Round {round_number} has been pruned. Round 0 is kept{later}.")
        return self.give(chain.orders, "rollback", anchor=anchor)

    def invite(self, orders: Orders) -> str:
        """It changes when an admitted peer is banned, who could otherwise come back under a new identity."""
        secret = self._key.key_file() + f"{self.run.id}:{orders.expulsions}".encode()
        return base58.b58encode(blake3(secret, derive_key_context="pulse-swarm invite v1").digest(TOKEN_BYTES)).decode()

    def is_invited(self, orders: Orders, peer: str, proof: str) -> bool:
        return hmac.compare_digest(proof, proof_of(self.invite(orders), peer))

    def _keeps(self, chain: Chain, link: Link) -> bool:
        """Whether this folder alone could bring a new trainer there."""
        snapshots = leading_to(link, chain, load_snapshots(self._folder))[:1]
        links = chain.between(chain[snapshots[0].commit] if snapshots else chain.root, link)
        needed = [*(snapshot_blobs("trainer", s) for s in snapshots), *(round_blobs("trainer", k) for k in links)]
        return all(blob in self._folder.blobs for blobs in needed for blob in blobs)


def proof_of(invite: str, peer: str) -> str:
    """What is sent in the invite's place, so that a bootstrap that passes it on learns nothing."""
    claim = f"{invite.strip()}:{peer}".encode(errors="replace")
    return blake3(claim, derive_key_context="pulse-swarm invite proof v1").hexdigest()
