"""Requests between simulated processes, with delay, loss, repeats and cuts."""

import asyncio
from collections import Counter
from contextvars import Context
from math import inf

from pulse_swarm.errors import CutOffError, PeerError, RefusedError, UnavailableError
from pulse_swarm.net.transport import AccessPolicy
from pulse_swarm.protocol.reports import Traffic

RECORD_SECONDS = 60


class Internet:
    """The links between all simulated processes, and the DHT's records."""

    def __init__(self, loop, random):
        self.loop, self.random = loop, random
        self.delay, self.loss, self.repeats = (0.005, 0.08), 0.0, 0.0
        self.black_holes = set()  # (a, b): nothing that a sends gets to b, neither requests nor replies
        self.firewalls = set()  # (a, b): a cannot call b, though it can answer b's calls
        self.ports = {}
        self.records = {}
        self.blob_bytes = Counter()  # by (sender, receiver, hash)
        self.transfer_seconds = None  # of (sender, receiver, blob), if links have a limited rate
        self.taps = []  # each is told of (sender, receiver, method, request) as a request leaves
        self._context = Context()

    def heal(self):
        self.black_holes.clear()
        self.firewalls.clear()

    def carry(self, sender, receiver, call, on_arrival, *arguments):
        if (sender, receiver) in self.black_holes:
            return
        if self.loss and self.random.random() < self.loss:
            if self.random.random() < 0.5:  # the other half vanish without a sign
                self.later(call.fail, CutOffError("connection reset"))
            return
        self.later(on_arrival, *arguments)

    def later(self, callback, *arguments):
        self.loop.call_later(self.random.uniform(*self.delay), callback, *arguments, context=self._context)


class Call:
    """A request in flight."""

    def __init__(self, caller, callee, method, request, loop):
        self.caller, self.callee, self.method, self.request = caller, callee, method, request
        self.reply = loop.create_future()
        self.handlers = []

    def cancel_handlers(self):
        for task in self.handlers:
            task.cancel()

    def finish(self, reply):
        if not self.reply.done():
            self.reply.set_result(reply)

    def fail(self, error):
        self.finish(error)


class Port:
    """One process's `Transport`. Messages travel as objects: the wire format has tests of its own."""

    addresses = ()
    access = AccessPolicy()

    def __init__(self, internet, process):
        self._internet, self._process, self._me = internet, process, process.peer_id
        self._handlers, self._calls, self._answering = {}, {}, {}
        self._is_open = True
        internet.ports[self._me] = self

    async def call(self, peer, method, request):
        internet = self._internet
        for tap in list(internet.taps) if self._is_open else ():
            tap(self._me, peer, method, request)
        if not self._is_open:
            await asyncio.sleep(0.1)
            raise UnavailableError("this process is dead")
        call = Call(self._me, peer, method, request, internet.loop)
        self._calls[call] = None
        seconds = inf if method.is_open_ended else method.stall_seconds or method.timeout_seconds
        timer = internet.loop.call_later(seconds, call.fail, UnavailableError("no reply"))
        if (self._me, peer) not in internet.firewalls:
            for _ in range(1 + (internet.repeats > 0 and internet.random.random() < internet.repeats)):
                internet.carry(self._me, peer, call, self._deliver, call)
        try:
            reply = await call.reply
        finally:
            timer.cancel()
            del self._calls[call]
            if method.is_open_ended and self._is_open:
                internet.carry(self._me, peer, call, call.cancel_handlers)
        if isinstance(reply, Exception):
            raise type(reply)(*reply.args)
        if method.name == "blob-chunk" and internet.transfer_seconds:
            await asyncio.sleep(internet.transfer_seconds(peer, self._me, reply.data))
        return reply

    async def serve(self, method, handler):
        self._handlers[method.name] = handler

    def enforce(self, access):
        self.access = access

    def reject(self, peer, reason):
        self._process.events.emit("rejected", peer_id=peer, reason=reason)

    def locate(self, peer, role, addresses):
        pass

    def traffic(self):
        return Traffic()

    async def hang_up(self, peer):
        for call in self._calls:
            if call.callee == peer:
                call.fail(UnavailableError("hung up"))

    async def advertise(self, run, role):
        if self._reaches_the_dht():
            self._internet.records[role, self._me] = self._internet.loop.time() + RECORD_SECONDS

    async def look_up(self, run, role):
        records = self._internet.records.items() if self._reaches_the_dht() else ()
        return {peer: [] for (kind, peer), expiry in records if kind == role and expiry > self._internet.loop.time()}

    def close(self):
        self._is_open = False
        del self._internet.ports[self._me]
        for task, call in self._answering.items():
            task.cancel()
            self._internet.carry(self._me, call.caller, call, call.fail, CutOffError("connection reset"))

    def _reaches_the_dht(self):
        """Returns whether the first bootstrap is reachable. The real DHT can do without it."""
        entry = (self._process.entry_points or [self._me])[0]
        return self._is_open and entry in self._internet.ports and (self._me, entry) not in self._internet.black_holes

    def _deliver(self, call):
        port = self._internet.ports.get(call.callee)
        if port and call.method.name in port._handlers:
            task = self._internet.loop.create_task(port._answer(call), context=port._process.context.copy())
            port._answering[task] = call
            call.handlers.append(task)
            task.add_done_callback(port._answering.pop)
        else:
            self._internet.carry(call.callee, call.caller, call, call.fail, UnavailableError("does not answer"))

    async def _answer(self, call):
        try:
            if reason := self.access.deny_reason(call.caller, call.method.callers):
                raise PeerError(f"a {call.method.name} request from {reason}")
            reply = await self._handlers[call.method.name](call.caller, call.request)
        except (PeerError, UnavailableError) as error:
            if isinstance(error, PeerError):
                self.reject(call.caller, str(error))
            reply = RefusedError(str(error))
        except Exception as error:
            return self._process.report_crash(error)
        if self._is_open:
            if call.method.name == "blob-chunk" and not isinstance(reply, Exception):
                self._internet.blob_bytes[self._me, call.caller, call.request.blob.hash] += len(reply.data)
            self._internet.carry(self._me, call.caller, call, call.finish, reply)
        return None
