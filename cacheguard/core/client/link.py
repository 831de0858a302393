"""Runs the row cache's scripts on the right server, behind the breaker."""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import Any

from redis.exceptions import ResponseError, TryAgainError

from cacheguard.core.client.breaker import Breaker
from cacheguard.core.client.exchange import Request, exchange, send_ahead
from cacheguard.core.client.latency import Latency, SlowRedis
from cacheguard.core.client.node import FAULTS, IDENTIFY, Command, Node, is_outage
from cacheguard.core.client.script import Script
from cacheguard.core.client.topology import Topology
from cacheguard.core.client.transport import Transport, glob_escape
from cacheguard.core.clock import monotonic
from cacheguard.core.errors import RedisAway
from cacheguard.reasons import Reason

__all__ = ["FAULTS", "Call", "Link"]

logger = logging.getLogger("cacheguard")

# A script, the names of its keys, and its arguments.
Call = tuple[Script, Sequence[str], Sequence[str | bytes | int]]

OLDEST_REDIS = 7
# A server that was slow must come this far under the limit, so that one that hovers there doesn't flap.
RECOVERY_MARGIN = 0.7
# Answering a PING is not enough: a primary must run a script that writes.
_WRITE = Script(b"return redis.call('DEL', KEYS[1])")
_reply_of = attrgetter("reply")


class ScriptRefused(ResponseError):
    """Redis is up, but doesn't run a script that rows need."""


class Link(Transport):
    """Keys are named without the prefix. Every script gets its server's identity as ARGV[1].

    A call raises RedisAway if a server that it needs is down, slow, or refuses the script.
    """

    def __init__(
        self,
        topology: Topology,
        breaker: Breaker,
        prefix: str,
        exercise: Callable[["Link"], None] = lambda link: None,
    ) -> None:
        """`exercise` runs each of the real scripts once, harmlessly, on the link that it is given."""
        super().__init__(topology, breaker, prefix)
        self.exercise = exercise
        self.latency = Latency(topology.timeout)
        # Whether every primary that could be reached had an identity, when they were last asked.
        self.is_identified = False
        self.no_identity_cause = ""

    def run(self, script: Script, names: Sequence[str], args: Sequence[str | bytes | int]) -> Any:
        """Run one script. If the link is sharded, its keys must share a hash tag."""
        return self.run_all([(script, names, args)])[0]

    def run_all(
        self, calls: Sequence[Call], identify: bool = False, then: Request | None = None
    ) -> list[Any]:
        """Run scripts in one round trip, in order unless the link is sharded, and return their replies.

        If one shard is away, the calls for the others still run, unless one of the scripts serves. With
        `identify`, every primary is asked in the same trip who it is. `then` is a plain command for
        that trip, whose reply is left in it.
        """
        requests = self._requests(calls)
        # Fill tokens that the other shards granted would be left with no holder.
        serves = (
            self._shard_breakers and self.open_breakers() and any(script.serves for script, _, _ in calls)
        )
        if serves and not all(self.is_up(names[0]) for _, names, _ in calls):
            raise RedisAway
        questions = self._identity_requests() if identify else []
        has_succeeded = self._send_timed([*requests, *questions, then] if then else requests + questions)
        if identify:
            self._recognize(questions)
        return self._replies(requests, has_succeeded)

    def start_all(self, calls: Sequence[Call]) -> Callable[[], list[Any]]:
        """Send scripts to a server that is not sharded. Return a function that waits for their replies."""
        if self.breaker.is_open:
            raise RedisAway
        requests = self._requests(calls)
        try:
            send_ahead(self.topology.node_for(requests[0].key), requests, self._admit)
        except FAULTS as error:
            raise self._failed(None, error) from None
        # That wait is not timed, since it says nothing of how quick Redis is.
        return lambda: self._replies(requests, self.send(requests))

    def _requests(self, calls: Sequence[Call]) -> list[Request]:
        with_prefix, requests = self.prefix.__add__, []
        for script, names, args in calls:
            keys = list(map(with_prefix, names))
            requests.append(Request(keys[0].encode(), args, script, keys))
        return requests

    def _replies(self, requests: Sequence[Request], has_succeeded: bool) -> list[Any]:
        replies = list(map(_reply_of, requests))
        for reply in () if has_succeeded else replies:
            if isinstance(reply, RedisAway):
                raise RedisAway(reply.reason)
        if len(requests) > 1 and not self.sharded and _ran_out_of_order(requests):
            raise self._failed(None, ConnectionError("Redis flushed its scripts in the middle of a call."))
        return replies

    def pipeline(self, name: str, commands: Sequence[Command], repeatable: bool = False) -> list[Any]:
        """Send plain commands to the server that holds `name`. A refusal is returned, not raised."""
        requests = [Request(self.key(name), command, repeatable=repeatable) for command in commands]
        self.send(requests)
        if any(isinstance(request.reply, RedisAway) for request in requests):
            raise RedisAway
        return [request.reply for request in requests]

    def scan(self, prefix: str = "") -> Iterator[list[str]]:
        """Yield the names that start with `prefix`, in batches."""
        for keys in self.scan_keys(glob_escape(self.prefix + prefix).encode() + b"*"):
            yield [key.decode(errors="replace").removeprefix(self.prefix) for key in keys]

    def call(self, node: Node, script: Script, keys: Sequence[str], args: Sequence[str | bytes | int]) -> Any:
        """Run a script on this server, with whole keys and past the breaker. Raises one of FAULTS."""
        if self._abandoned:
            raise RedisAway
        request = Request(keys[0].encode(), args, script, keys, node)
        exchange(self.topology, [request], lambda *_: None)
        if isinstance(request.reply, Exception):
            raise request.reply
        return request.reply

    def identify(self) -> bool:
        """Ask each primary again who it is, since connections can outlive a failover and a fail-back."""
        self.run_all([], identify=True)
        return self.is_identified

    def recover(self) -> bool:
        """Probe behind the open breakers, with back-off, and say whether all are closed by now."""
        if self._abandoned:
            return False
        for shard, breaker in self.open_breakers().items():
            if breaker.is_due_a_probe:
                breaker.note_probe(self.is_fit(shard))
        return not self.open_breakers()

    def is_fit(self, shard: Node | None = None) -> bool:
        """After a refusal, Redis must also run the real scripts, or the breaker would open again at once."""
        if not super().is_fit(shard):
            return False
        if shard is None and self.breaker.error_type is ScriptRefused:
            trial = self.trial()
            try:
                self.exercise(trial)
                self._sharded = trial.sharded
            except RedisAway:
                return False
        return True

    def trial(self) -> "Link":
        """Return a link to the same servers whose failures are neither logged nor held against this one."""
        trial = Link(self.topology, Breaker(self.breaker.alias, lambda: None, quiet=True), self.prefix)
        trial.latency = self.latency
        return trial

    def check(self, node: Node) -> None:
        """Raise RedisAway, and open the breaker, unless this primary is fit for use."""
        with self.guarded(node):
            try:
                self._check(node)
            except ResponseError as error:
                raise self._refused(node, error) from None

    def _check(self, node: Node) -> None:
        key = self._probe_key(node)
        margin = RECOVERY_MARGIN if self._breaker_of(node).error_type is SlowRedis else 1.0
        trip = partial(self.call, node, _WRITE, [key], ())
        wire = node.acquire()
        wire.release()
        if _WRITE.sha not in wire.scripts:  # so that neither connecting nor loading is timed
            trip()
        self.latency.check(trip, margin)

    def _send_timed(self, requests: Sequence[Request]) -> bool:
        began = monotonic()
        has_succeeded = self.send(requests)
        ended = monotonic()
        if self.latency.slow_runs or ended - began > self.latency.limit:
            for node in {request.node for request in requests}:
                if node and self.latency.is_suspect(node, began, ended):
                    with suppress(RedisAway):  # the replies are good all the same
                        self.check(node)
        return has_succeeded

    def _admit(self, node: Node, requests: Sequence[Request]) -> None:
        super()._admit(node, requests)
        is_settling = node.serves_from and monotonic() < node.serves_from
        if is_settling and any(each.script and each.script.serves for each in requests):
            raise RedisAway(Reason.NEW_PRIMARY)

    def _judge(self, request: Request) -> None:
        if request.script and request.node:
            request.reply = self._refused(request.node, request.reply)
        else:
            super()._judge(request)

    def _refused(self, node: Node, error: Exception) -> RedisAway:
        """A refusal is not one shard's fault, so it opens the breaker of the whole link."""
        if is_outage(error) or isinstance(error, TryAgainError):
            return self._failed(node, error)
        if self.breaker.is_open:
            return RedisAway()
        cause = "Redis refuses a script that cached rows need"
        with suppress(*FAULTS):
            version = re.search(rb"redis_version:((\d+)\S*)", node.call("INFO", "server"))
            if version and int(version[2]) < OLDEST_REDIS:
                cause = f"Redis {version[1].decode()} is too old: cached rows need {OLDEST_REDIS}.0 or later"
        return self._failed(None, ScriptRefused(f"{cause}. It said: {error}"))

    def _scan_refused(self, error: Exception) -> Exception:
        return error if isinstance(error, RedisAway) else self._failed(None, error)

    def _identity_requests(self) -> list[Request]:
        with self.guarded():
            return [Request(b"", IDENTIFY, node=node) for node in self.topology.primaries()]

    def _recognize(self, questions: Sequence[Request]) -> None:
        answered = []
        for question in questions:
            if question.node and not isinstance(question.reply, RedisAway):
                with suppress(RedisAway), self.guarded(question.node):
                    question.node.recognize(question.reply)
                    answered.append(question.node)
        if not answered:
            raise RedisAway
        cause = next((node.no_identity_cause for node in answered if not node.identity), "")
        cause = cause and (
            f"Nothing is served from the cache: {cause}, so a restart or a failover would go unnoticed."
        )
        if cause and cause != self.no_identity_cause and not self.breaker.quiet:
            logger.warning("%s", cause)
        self.is_identified, self.no_identity_cause = not cause, cause


def _ran_out_of_order(requests: Sequence[Request]) -> bool:
    """Say whether a script had to be sent again although a later one had run."""
    resent = [request.with_source for request in requests]
    return resent != sorted(resent)
