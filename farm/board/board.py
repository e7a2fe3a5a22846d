"""The board's transitions, each one script in `lua/`. `lua/common.lua` describes the keys."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from importlib.resources import files
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from farm.action import AUXILIARY_KINDS
from farm.board.messages import (
    KEY_PREFIX,
    LOG_BYTES_KEPT,
    PROTOCOL,
    STOPPING,
    BuildStatus,
    Claim,
    Demand,
    Event,
    HeartbeatReply,
    Identity,
    KeyNews,
    KeyStatus,
    LogSoFar,
    LostWorker,
    Needs,
    NeedsRoom,
    Notice,
    Offer,
    Outcome,
    QueueInfo,
    Shard,
    Suspicion,
    WorkerInfo,
    build_id,
    own_queue,
)
from farm.errors import FarmError
from farm.journal import Attempt
from farm.settings import Priority
from farm.system.redis_client import RedisClient

Model = TypeVar("Model", bound=BaseModel)

# Keeps each script to a few milliseconds, during which Redis serves nobody else.
SHARDS_PER_CALL = 200
TOOLKIT_SECONDS = 3600
DRAINED_KEY, DRAINED_BY_KEY = "farm:board:1:drained", "farm:drained-by"
ARCH = os.uname().machine
_FOR_EVERY_SCRIPT = {
    "protocol": PROTOCOL,
    "auxiliary_kinds": AUXILIARY_KINDS,
    "own_queues": KEY_PREFIX + own_queue(""),
}


class Board:
    def __init__(self, client: RedisClient, lease: float) -> None:
        self.client = client
        self._lease = lease
        self._prefix = f"farm:board:{PROTOCOL}:"
        sources = {path.name[:-4]: path.read_text() for path in files("farm.board").joinpath("lua").iterdir()}
        common = sources.pop("common")
        self._scripts = {name: client.redis.register_script(common + text) for name, text in sources.items()}

    # For coordinators

    def open(self, build: str, priority: Priority, *, fail_fast: bool, user: str = "") -> None:
        """The builds of one `user` divide one share."""
        place = get_args(Priority).index(priority)
        self._run("open", build=build, priority=place, user=user, arch=ARCH, fail_fast=fail_fast)

    def await_worker(self, needs: Iterable[Needs], arch: str) -> None:
        """Shows them as waiting, for two ticks."""
        self._run("await_worker", needs=[one.encode().decode() for one in needs], arch=arch)

    def post(self, build: str, shards: Sequence[Shard]) -> list[str]:
        """Returns the tickets that another build had posted already."""
        joined = []
        for start in range(0, len(shards), SHARDS_PER_CALL):
            batch = [
                _estimates(shard) | {"tickets": [(t.id, t.model_dump_json()) for t in shard.tickets]}
                for shard in shards[start : start + SHARDS_PER_CALL]
            ]
            joined += self._run("post", build=build, shards=batch)
        return [ticket.decode() for ticket in joined]

    def revise(self, build: str, shards: Sequence[Shard]) -> None:
        for start in range(0, len(shards), SHARDS_PER_CALL):
            batch = [_estimates(s) | {"member": s.member} for s in shards[start : start + SHARDS_PER_CALL]]
            self._run("revise", build=build, shards=batch)

    def withdraw(self, build: str, needs: Needs, tickets: Sequence[str]) -> list[str]:
        """Returns the tickets that this build is rid of. The others are running, or have run."""
        withdrawn = []
        for start in range(0, len(tickets), SHARDS_PER_CALL):
            batch = tickets[start : start + SHARDS_PER_CALL]
            withdrawn += self._run("withdraw", build=build, needs=needs.encode().decode(), tickets=batch)
        return [ticket.decode() for ticket in withdrawn]

    def renew_build(
        self, build: str, posted: int = 0, heard: int = 0, demand: Demand | None = None
    ) -> BuildStatus:
        """Keeps the build open. It has posted so many tickets, and read so many events."""
        news = {"demand": demand.model_dump_json()} if demand else {}
        reply = self._run("renew_build", build=build, posted=posted, heard=heard, **news)
        status: BuildStatus = reply.decode()
        return status

    def demands(self) -> list[Demand]:
        """Those of all open builds."""
        texts = self.client.call(partial(self.client.redis.hvals, f"{self._prefix}demands"))
        return [_parse(Demand, text) for text in texts]

    def events(self, build: str, after: str, wait: float) -> tuple[list[Event], str]:
        """The events that follow the position `after` ("0" at first), and the new position."""
        streams = {f"{self._prefix}events:{build}": after}
        reply = self.client.call(partial(self.client.redis.xread, streams, 1000, max(1, int(wait * 1000))))
        entries = reply[0][1] if reply else []
        events = [_parse(Event, fields[b"event"]) for _, fields in entries]
        return events, entries[-1][0].decode() if entries else after

    def logs(self, tickets: Sequence[str]) -> list[LogSoFar]:
        """One that is not running has an empty log."""

        def read() -> Any:
            pipeline = self.client.redis.pipeline(transaction=False)
            for ticket in tickets:
                pipeline.hmget(f"{self._prefix}ticket:{ticket}", ["token", "log_start", "log"])
            return pipeline.execute()

        return [
            LogSoFar((token or b"").decode(), int(start or 0), data or b"")
            for token, start, data in self.client.call(read)
        ]

    def last_log(self, build: str, ticket: str) -> bytes | None:
        """What a step had printed, if its build's journal does not have that, or does not yet."""
        reply: bytes | None = self._run("last_log", build=build, ticket=ticket)
        return reply

    def includes_of(self, toolkit: str) -> bytes | None:
        """None until a worker has described it."""
        text: bytes | None = self.client.call(
            partial(self.client.redis.get, f"{self._prefix}toolkit:{toolkit}")
        )
        return text

    def halt(self, build: str) -> None:
        self._run("halt", build=build)

    def close(self, build: str) -> None:
        while self._run("close", build=build):
            pass

    # For workers

    def heartbeat(self, info: WorkerInfo, leases: Sequence[tuple[str, str]]) -> HeartbeatReply:
        """`leases` are (ticket id, token) pairs. Those that are revoked come back as "<token> <id>"."""
        who = info.model_dump(include={"name", "origin", "channel", "arch"})
        call = self._call(
            "heartbeat",
            info=info.model_dump_json(),
            leases=leases,
            stopping=info.paused == STOPPING,
            toolkits=info.tagged("toolkit"),
            toolkit_seconds=TOOLKIT_SECONDS,
            **who,
        )
        return _parse(HeartbeatReply, self.client.once(call))

    def describe_toolkit(self, toolkit: str, includes: str) -> None:
        """For the submitters that lack it. Heartbeats keep this on the board."""
        key = f"{self._prefix}toolkit:{toolkit}"
        self.client.once(partial(self.client.redis.set, key, includes, ex=TOOLKIT_SECONDS))

    def has_work_for(self, offer: Offer) -> bool:
        return bool(self.client.once(self._claim(offer)))

    def claim(self, offer: Offer, token: str) -> Claim | NeedsRoom | None:
        # Not repeated: if only the answer was lost, the lease expires and the shard returns.
        reply = self.client.once(self._claim(offer, token=token))
        if reply in (b"interactive", b"nightly"):
            return NeedsRoom(interactive=reply == b"interactive")
        return _parse(Claim, reply) if reply else None

    def begin(self, ticket: str, token: str, slot: int) -> bool:
        return bool(self._run("begin", ticket=ticket, token=token, slot=slot))

    def finish(self, ticket: str, token: str, outcome: Outcome, suspects: Mapping[str, Suspicion]) -> bool:
        return bool(
            self._run(
                "finish",
                ticket=ticket,
                token=token,
                outcome=outcome.model_dump_json(),
                # The coordinator sends a missing input again, so that is no failure yet.
                failed=outcome.fault not in (None, "missing"),
                suspects=[(worker, why.toolkit, why.model_dump_json()) for worker, why in suspects.items()],
            )
        )

    def say(self, ticket: str, token: str, worker: str, text: str) -> None:
        self._run("say", what="said", ticket=ticket, token=token, worker=worker, text=text)

    def say_held_up(self, ticket: str, token: str, worker: str, wanted: str, text: str) -> None:
        self._run("say", what="held_up", ticket=ticket, token=token, worker=worker, wanted=wanted, text=text)

    def add_to_log(self, ticket: str, token: str, skipped: int, text: str) -> None:
        news = {"skipped": skipped, "text": text, "kept": LOG_BYTES_KEPT}
        self.client.once(self._call("add_to_log", ticket=ticket, token=token, **news))

    def hand_back(self, ticket: str, token: str) -> None:
        self._run("hand_back", ticket=ticket, token=token)

    def retry(self, ticket: str, token: str, attempt: Attempt, needs: Needs, memory: int) -> None:
        again = {
            "attempt": attempt.model_dump_json(),
            "needs": needs.encode().decode(),
            "memory": str(memory),
        }
        self._run("hand_back", ticket=ticket, token=token, **again)

    def leave(self, worker: str, origin: str, *, has_failed: bool = False) -> None:
        self._run("leave", name=worker, origin=origin, has_failed=has_failed)

    # For workers, about tiling keys

    def report_keys(self, news: KeyNews) -> KeyStatus:
        call = self._call("report_keys", news=news.model_dump(mode="json", exclude_none=True))
        return _parse(KeyStatus, self.client.once(call))

    def next_notice(self, worker: str, wait: float) -> Notice | None:
        inbox = f"{self._prefix}inbox:{worker}"
        reply = self.client.once(partial(self.client.redis.blpop, inbox, max(0.01, round(wait, 3))))
        return _parse(Notice, reply[1]) if reply else None

    # For administrators

    def workers(self) -> list[WorkerInfo]:
        known = [_worker_info(text) for text in self._run("roster")]
        return sorted(known, key=lambda worker: worker.name)

    def lost_workers(self) -> list[LostWorker]:
        """The latest first."""
        return [LostWorker(_worker_info(text), float(seen)) for text, seen in self._run("lost_workers")]

    def queues(self) -> list[QueueInfo]:
        rows = map(json.loads, self._run("backlog"))
        return [
            QueueInfo(**row | {"build": build_id(row["build"]), "needs": _parse(Needs, row["needs"])})
            for row in rows
            if row["shards"] or row["steps"] or row["keys"]
        ]

    def drain(self, worker: str, by: str = "") -> None:
        self.client.call(partial(self.client.redis.hset, DRAINED_BY_KEY, worker, by))
        self.client.call(partial(self.client.redis.sadd, DRAINED_KEY, worker))

    def resume(self, worker: str) -> None:
        self.client.call(partial(self.client.redis.srem, DRAINED_KEY, worker))
        self.client.call(partial(self.client.redis.hdel, DRAINED_BY_KEY, worker))
        self.client.call(partial(self.client.redis.delete, f"{self._prefix}suspicions:{worker}"))

    def end_suspicion(self, worker: str, toolkit: str) -> None:
        self.client.call(partial(self.client.redis.hdel, f"{self._prefix}suspicions:{worker}", toolkit))

    def _claim(self, offer: Offer, **more: str) -> partial[Any]:
        given = offer.model_dump(exclude_none=True)
        return self._call("claim", offer=given, **more)

    def _call(self, script: str, **argument: Any) -> partial[Any]:
        text = json.dumps({**_FOR_EVERY_SCRIPT, "lease": self._lease, **argument})
        return partial(self._scripts[script], args=[text])

    def _run(self, script: str, **argument: Any) -> Any:
        return self.client.call(self._call(script, **argument))


def _estimates(shard: Shard) -> dict[str, Any]:
    # Memory goes as text, which Lua leaves exact.
    return {"needs": shard.needs.encode().decode(), "rank": shard.rank, "memory": str(shard.memory)}


def _worker_info(text: bytes) -> WorkerInfo:
    known = _parse(Identity, text)
    if known.protocol == PROTOCOL:
        return _parse(WorkerInfo, text)
    why = f"speaks protocol {known.protocol}, not {PROTOCOL}; install one release of farm on both hosts"
    return WorkerInfo(name=known.name, protocol=known.protocol, paused=why)


def _parse(model: type[Model], text: bytes | str) -> Model:
    try:
        return model.model_validate_json(text)
    except ValidationError as error:
        raise FarmError(
            f"The board's {model.__name__} message is refused: {error.errors()[0]['msg']}. "
            "Check what else writes to this Redis."
        ) from error
