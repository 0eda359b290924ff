"""The invariants. The auditor sees every disk, and works each commit out for itself from the contributions."""

from collections import Counter, defaultdict

from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.messages import stale_steps_in, steps_in
from pulse_swarm.protocol.sent_log import KEPT_CONTRIBUTIONS
from simulator.toys import added, hash_of, next_momentum, scaled


class InvariantError(AssertionError):
    """A run has broken one of the protocol's invariants."""


class Auditor:
    """Follows each inner step, as a numbered coin, through contributions, commits and error buffers."""

    def __init__(self, run):
        self.chain = Chain(run)
        self.blobs = {}
        self.liars = set()  # trainers whose arithmetic a test has made wrong
        self._states = {run.id: (Counter(), "")}
        self._minted = defaultdict(list)  # by trainer
        self._minter = []  # by coin
        self._sent = defaultdict(list)  # by trainer: the contributions that have been in its stored sent log
        self._perishable = set()  # coins that a crash may have destroyed
        self._spoiled = set()  # coins whose trainer's sent log or checkpoint was damaged on disk
        self._final = {}  # by epoch: the latest commit that the organiser has declared final

    def mint(self, trainer):
        self._minted[trainer].append(len(self._minter))
        self._minter.append(trainer)
        return self._minted[trainer][-1]

    def coins_of(self, trainer):
        return self._minted[trainer]

    def coins_at(self, commit):
        return set(+self._states[commit][0])

    def on_contribution(self, trainer, contribution):
        self._sent[trainer].append(contribution)

    def on_crash(self, trainer, saved_error_buffer):
        """A crash may lose only the work that is in neither a stored contribution nor the checkpoint."""
        safe = {coin for contribution in self._sent[trainer] for coin in self._coins_in(contribution)}
        self._perishable |= set(self._minted[trainer]) - safe - saved_error_buffer.keys()

    def on_damage(self, trainer):
        self._spoiled |= set(self._minted[trainer])

    def on_commit(self, commit):
        """No contribution, and no step's work, is applied twice on a chain."""
        if commit.id in self.chain:
            return
        header, (theta, momentum) = self.chain.add(commit), self._states[commit.body.parent]
        total = added(*map(self._coins_in, header.contributions))
        theta = added(theta, total)
        self._states[header.id] = (
            theta,
            next_momentum(momentum, total, [*steps_in(header.contributions), stale_steps_in(header.contributions)]),
        )
        if header.weights_hash != hash_of(*self._states[header.id]) and commit.author not in self.liars:
            raise InvariantError(f"wrong weights: the commit of round {header.round} has a false hash")
        for coin in total:
            if theta[coin] not in (0, 1) and not self._is_excused(coin, header):
                raise InvariantError(f"applied twice: coin {coin} counts {theta[coin]} times in round {header.round}")

    def check_weights(self, name, commit, weights_hash):
        """The same commit means the same weights, and they are the sum of its contributions."""
        if weights_hash != hash_of(*self._states[commit]):
            raise InvariantError(f"wrong weights: {name} in round {self.chain[commit].round}")

    def on_finality(self, finality, confirmations):
        """The organiser declares final only what a trainer has computed, and never goes back on it within an epoch."""
        header = self.chain[finality.position.commit]
        if header.weights_hash != hash_of(*self._states[header.id]):
            raise InvariantError(f"finality: round {header.round} has a false hash")
        before = self._final.get(finality.epoch)
        if before and not self.chain.leads_to(before.id, header):
            raise InvariantError(f"finality: round {header.round} does not follow the final round {before.round}")
        if (
            before
            and header is not before
            and not any(self.chain.leads_to(header.id, self.chain[c]) for c in confirmations)
        ):
            raise InvariantError(f"finality: no trainer has confirmed round {header.round}")
        self._final[finality.epoch] = header

    def forget_finality(self):
        """The organiser has lost its record, perhaps before any peer had heard of it."""
        self._final.clear()

    def check_final(self, name, chain, commit):
        """A node moves only along the history of the finality that it has, and not beyond it in a stopped run."""
        final, header = chain[chain.finality.body.position.commit], chain[commit]
        if not chain.leads_to(header.id, final) and (chain.is_stopped or not chain.leads_to(final.id, header)):
            raise InvariantError(f"finality: {name} is at a round {header.round} that leaves the final {final.round}")

    def check_config(self, name, chain, commit):
        """A node moves to a round under an outdated config only if the organiser has named it, or a later one."""
        header, orders = chain[commit], chain.orders
        is_vouched = chain.lacks_anchor or any(
            chain.leads_to(commit, chain[c]) for c in (chain.final.id, orders.anchor) if c
        )
        if header.config != orders.config and header.config in orders.manifests and not is_vouched:
            raise InvariantError(f"amendment: {name} is at a round {header.round} under an outdated config")

    def check_books(self, name, trainer, commit, holdings):
        """Each step's work is in the chain or with its trainer, once: what was left out has come back."""
        for coin in self._minted[trainer]:
            count = holdings[coin]
            is_right = count == 1 or (count == 0 and coin in self._perishable)
            if not is_right and not self._is_excused(coin, self.chain[commit]):
                raise InvariantError(f"books: {name} counts coin {coin} {count} times")

    def share_applied(self, trainer, commit):
        theta = self._states[commit][0]
        return sum(theta[coin] for coin in self._minted[trainer]) / len(self._minted[trainer])

    def _coins_in(self, contribution):
        config = contribution.body.config
        units = added(*(self.blobs[shard.hash] for shard in contribution.body.shards))
        return scaled(units, config and config.learning_rate, -1)

    def _is_excused(self, coin, head):
        """Returns whether a coin may be miscounted: after damage, or a fork that is older than the sent log."""
        sent = self._sent[self._minter[coin]]
        return coin in self._spoiled or any(
            coin in self._coins_in(old)
            and self.chain.includes(self.chain[successor.body.parent], old) != self.chain.includes(head, old)
            for old, successor in zip(sent, sent[KEPT_CONTRIBUTIONS:], strict=False)
        )
