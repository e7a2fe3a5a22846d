import itertools
from collections import Counter

import pytest

from farm.board.board import Board
from farm.board.messages import PROTOCOL, Claim, Needs, Offer, Outcome, Shard, Suspicion, Ticket, WorkerInfo
from farm.journal import Attempt
from farm.system.redis_client import RedisClient
from tests.harness import wait_for

COMPILE = Needs(kind="compile", tags=("soc:x",))
DONE = Outcome()


def ticket(name):
    return Ticket(id=name, action="0" * 64, name=name, timeout=1, cache="use")


def shard(names, rank=0, memory=0, needs=COMPILE):
    return Shard(tickets=list(map(ticket, names.split())), needs=needs, rank=rank, memory=memory)


class Table(Board):
    """The board with two workers, and leases that last until a test ends them."""

    def __init__(self, server):
        super().__init__(RedisClient(server.url, retry_seconds=0), lease=3600)
        self.tokens, self._running, self._builds = {}, {}, {}
        self._serial = itertools.count()
        self.beat("a")
        self.beat("b")

    def beat(self, name, *leases, **fields):
        info = WorkerInfo(
            name=name, protocol=PROTOCOL, tags=["soc:x", "toolkit:t"], cores=8, devices=2, **fields
        )
        return self.heartbeat(info, leases)

    def start(self, build, *shards, priority="interactive", fail_fast=False):
        self.open(build, priority, fail_fast=fail_fast)
        self.post(build, shards)

    def take(self, worker="a", **offer):
        held = Counter(self._builds[token] for token in set(self._running.values()) if token[0] == worker)
        offer = {"beside_slots": False, "empty": offer.get("idle", True), "held": held, **offer}
        claim = self.claim(Offer(worker=worker, **offer), f"{worker}{next(self._serial)}")
        if not isinstance(claim, Claim):
            return None
        ids = [lease.ticket.id for lease in claim.leases]
        self.tokens |= dict.fromkeys(ids, claim.token)
        self._running[ids[0]], self._builds[claim.token] = claim.token, claim.build
        return " ".join(ids)

    def take_all(self, worker="a", **offer):
        return list(iter(lambda: self.take(worker, **offer), None))

    def end(self, name, outcome=DONE):
        self._running.pop(name, None)
        return self.finish(name, self.tokens[name], outcome, {})

    def expire(self, name):
        self.client.redis.zadd(f"{self._prefix}leases", {name: 0})
        self.client.redis.hset(f"{self._prefix}clock", "grace", 0)
        self.beat("b")

    def story(self, build):
        return [f"{event.what} {event.ticket}".strip() for event in self.events(build, "0", 0)[0]]


@pytest.fixture
def board(site):
    return Table(site.redis())


def test_the_longest_shard_goes_first_and_an_estimate_can_be_revised(board):
    board.start("one", shard("short", 1), shard("long", 9), shard("middle", 5), shard("misjudged", 0))
    board.revise("one", [shard("misjudged", 7)])
    assert board.take_all() == ["long", "misjudged", "middle", "short"]


def test_a_worker_is_lost_for_a_day_unless_it_was_told_to_stop_or_comes_back(board):
    redis, last_seen = board.client.redis, f"farm:board:{PROTOCOL}:last-seen"

    def lost():
        return {one.info.name for one in board.lost_workers()}

    for name, paused in {"old": "", "back": "", "stopping": "stopping", "failed": "", "left": ""}.items():
        board.beat(name, paused=paused)
    board.leave("failed", "", has_failed=True)
    board.leave("left", "")
    redis.zadd("farm:worker-expiry", dict.fromkeys(["old", "back", "stopping"], 0))
    assert lost() == {"old", "back", "failed"}
    board.expire("nothing")
    assert lost() == {"old", "back", "failed"} and len(board.workers()) == 2
    board.beat("back")
    redis.zincrby(last_seen, -86_401, "old")
    assert lost() == {"failed"}
    board.leave("back", "")
    assert set(redis.zrange(last_seen, 0, -1)) == {b"a", b"b", b"failed"}


def test_a_lost_worker_stays_lost_if_it_fails_to_start_again(board):
    board.client.redis.zadd("farm:worker-expiry", {"a": 0})
    board.beat("a", paused="starting", origin="second")
    board.leave("a", "second", has_failed=True)
    assert [(one.info.name, one.info.paused) for one in board.lost_workers()] == [("a", "")]


def test_a_full_redis_takes_the_end_of_a_step_that_has_a_log_and_a_workers_goodbye(board):
    board.start("one", shard("step"))
    board.take()
    board.client.redis.hset(f"farm:board:{PROTOCOL}:ticket:step", "log", "so far")
    board.client.redis.config_set("maxmemory", 1)
    board.end("step")
    board.leave("a", "")
    assert board.story("one")[-1] == "finished step"
    assert [one.name for one in board.workers()] == ["b"] and not board.lost_workers()


def test_the_log_of_a_step_that_waits_again_stays_until_it_begins(board):
    board.start("one", shard("step"))
    board.take()
    board.client.redis.hset(f"farm:board:{PROTOCOL}:ticket:step", "log", "so far")
    board.expire("step")
    assert board.client.redis.ttl(f"farm:board:{PROTOCOL}:last-log:step") > 80_000
    assert board.last_log("one", "step") == b"so far"
    board.take()
    assert board.last_log("one", "step") is None


def test_a_build_learns_which_tickets_another_has_posted_first(board):
    board.start("one", shard("first both"))
    board.open("two", "interactive", fail_fast=False)
    assert board.post("two", [shard("both second")]) == ["both"]


def test_interactive_builds_go_before_older_and_longer_nightly_ones(board):
    board.start("night", shard("n", 999), priority="nightly")
    board.start("day", shard("d1", 2), shard("d2", 1))
    assert board.take_all() == ["d1", "d2", "n"]


def test_the_build_with_the_fewest_running_steps_is_next(board):
    board.start("old", *(shard(f"o{n}", 100 - n) for n in range(4)))
    assert [board.take(), board.take()] == ["o0", "o1"]
    board.start("new", *(shard(f"n{n}", 9 - n) for n in range(4)))
    assert [board.take(), board.take(), board.take()] == ["n0", "n1", "o2"]
    board.end("o0")
    board.end("o1")
    assert board.take() == "o3"


def test_nothing_smaller_is_taken_while_the_best_shard_lacks_room(board):
    board.start(
        "one", shard("huge", 9, memory=900), shard("large", 5, memory=500), shard("small", 1, memory=1)
    )
    assert board.take(idle=False, memory=600) is None
    assert not board.has_work_for(Offer(worker="a", beside_slots=False, idle=False, empty=False, memory=600))
    assert board.take(idle=True, memory=600) == "huge"
    assert board.take_all(idle=False, memory=600) == ["large", "small"]


def test_room_goes_once_to_the_build_that_it_was_made_for(board):
    board.start("old", shard("o1", 2), shard("o2", 1))
    board.take()
    board.start("new", shard("large", 2, memory=900), shard("next", 1, memory=900))
    assert board.take(idle=False, memory=600) is None
    board.end("o1")
    assert board.take() == "large"
    board.end("large")
    assert board.take() == "o2"


def test_a_wait_for_a_device_holds_back_only_others_that_want_one(board):
    wants = [shard(f"d{n}", needs=Needs(kind="job", devices=n)) for n in (1, 2)]
    board.start("one", *wants, shard("plain"))
    assert board.take_all(idle=False, devices=1) == ["plain"]
    assert board.take_all(idle=False, devices=2) == ["d2", "d1"]


def test_interactive_slots_are_kept_from_nightly_builds(board):
    board.start("night", shard("n"), priority="nightly")
    board.start("day", shard("d"))
    assert board.take_all(idle=False, slots=1, nightly_slots=0) == ["d"]
    assert board.take_all(idle=False, slots=1, nightly_slots=1) == ["n"]


def test_a_worker_gets_only_what_it_can_run_and_lists_only_as_light_work(board):
    other, listing = Needs(kind="compile", tags=("soc:y",)), Needs(kind="output_json")
    board.start("one", shard("other", 9, needs=other), shard("list", 5, needs=listing), shard("own"))
    assert (board.take_all(), board.take_all(beside_slots=True)) == (["own"], ["list"])


def test_builds_share_a_run_at_the_better_of_their_priorities(board):
    board.start("night", shard("n", 9), shard("both alone", 1), priority="nightly")
    board.start("day", shard("both"))
    assert board.take_all() == ["both", "n", "alone"]
    board.start("late", shard("both"))
    board.close("day")
    assert board.end("both") and board.take() is None
    assert board.story("late") == ["started both", "finished both"]
    assert board.story("night").count("finished both") == 1


def test_closing_a_build_revokes_what_only_it_wanted_and_leaves_no_keys(board):
    board.start("one", shard("own", 3), shard("both", 2), shard("waiting", 1))
    board.start("two", shard("both"))
    board.take(), board.take()
    board.close("one")
    assert board.beat("a", *board.tokens.items()).revoked == [f"{board.tokens['own']} own"]
    assert board.take() is None
    board.close("two")
    kinds = {key.split(b":")[3] for key in board.client.redis.keys("farm:board:*")}
    assert kinds == {b"clock", b"arches", b"last-seen"}


def test_a_late_or_repeated_finish_changes_nothing(board):
    board.start("one", shard("k"), fail_fast=True)
    board.take("a")
    late = board.tokens["k"]
    board.expire("k")
    assert board.take("b") == "k"
    blame = {"b": Suspicion(ticket=ticket("k"), toolkit="t", message="late")}
    assert not board.finish("k", late, Outcome(fault="source"), blame)
    board.hand_back("k", late)
    assert board.end("k") and not board.end("k")
    assert board.story("one") == ["started k", "requeued k", "started k", "finished k"]
    assert not board.beat("b").suspicions


@pytest.mark.parametrize(("share_of_lease", "is_noticed"), [(0.1, True), (0.3, False)])
def test_a_closed_connection_counts_as_a_kill_unless_redis_was_long_away(board, share_of_lease, is_noticed):
    redis, prefix = board.client.redis, f"farm:board:{PROTOCOL}:"
    with redis.pubsub() as presence:
        presence.subscribe("of-a")
        wait_for(presence.get_message)
        board.beat("a", channel="of-a")
    wait_for(lambda: not redis.pubsub_channels())
    redis.hset(f"{prefix}clock", mapping={"last": redis.time()[0] - share_of_lease * 3600, "checked": 0})
    board.beat("b")
    assert redis.zrange(f"{prefix}disconnected", 0, -1) == [b"of-a"] * is_noticed


def test_only_a_ticket_that_had_begun_is_charged_with_a_lost_lease(board):
    board.start("one", shard("begun behind"))
    board.take()
    board.expire("begun")
    board.expire("behind")
    attempts = {event.ticket: len(event.attempts) for event in board.events("one", "0", 0)[0]}
    assert attempts == {"begun": 1, "behind": 0}


def test_a_retry_avoids_its_worker_only_while_another_can_take_it_and_keeps_its_memory(board):
    board.start("one", shard("k"))
    board.start("two", shard("k"))
    board.take("a")
    attempt = Attempt(worker="a", fault="killed", message="")
    board.retry("k", board.tokens["k"], attempt, COMPILE.model_copy(update={"avoid": ("a",)}), 500)
    assert board.take("a") is None
    board.beat("b", paused="drained")
    board.revise("two", [shard("k", memory=1)])
    assert board.take("a", idle=False, memory=499) is None
    assert board.take("a") == "k"


def test_a_failure_halts_a_fail_fast_build_but_not_one_that_shares_the_ticket(board):
    board.start("hasty", shard("bad behind", 9), shard("h"), fail_fast=True)
    board.start("patient", shard("bad", 9), shard("p"))
    board.take()
    board.end("bad", Outcome(fault="source"))
    assert not board.begin("behind", board.tokens["behind"], 0)
    assert board.take_all() == ["p"]


def test_a_drained_worker_claims_nothing_and_a_suspect_goes_on(board):
    board.start("one", shard("k1", 2), shard("k2", 1))
    board.drain("a")
    assert board.take("a") is None and board.beat("a").drained
    board.take("b")
    board.finish(
        "k1", board.tokens["k1"], DONE, {"b": Suspicion(ticket=ticket("k1"), toolkit="t", message="why")}
    )
    assert board.take("b") == "k2" and board.beat("b").suspicions[0].message == "why"
    board.resume("b")
    assert not board.beat("b").suspicions


def test_a_quarantined_worker_claims_only_what_has_long_had_no_other(board):
    board.start("one", shard("k", needs=Needs(kind="compile", tags=("toolkit:t",))), shard("other"))
    board.beat("a", quarantines={"t": "why"})
    assert board.take_all("a") == ["other"]
    board.leave("b", "")
    assert board.take("a", worker_grace=3600) is None
    assert board.take("a", worker_grace=0) == "k"


def test_a_renewal_notices_lost_tickets_and_lost_events(board):
    board.start("one", shard("k"))
    board.post("one", [shard("k")])
    board.take()
    assert board.renew_build("one", posted=1, heard=1) == "working"
    assert board.renew_build("one", 2, 1) == board.renew_build("one", 1, 2) == "forgotten"
    assert board.renew_build("unknown") == "forgotten"
    board.end("k")
    assert board.renew_build("one", 1, 1) == "working"
    assert board.renew_build("one", 1, 2) == "idle"


@pytest.mark.parametrize("evicted", ["ticket:*", "queue:*", "queues"])
def test_a_build_whose_waiting_work_was_evicted_is_idle(board, evicted):
    board.start("one", shard("k"))
    assert board.renew_build("one", 1) == "working"
    board.client.redis.delete(*board.client.redis.keys(f"farm:board:*:{evicted}"))
    assert board.renew_build("one", 1) == "idle"


def test_only_a_waiting_ticket_is_withdrawn_and_only_for_its_build(board):
    board.start("one", shard("running", 3), shard("shared", 2), shard("own", 1))
    board.start("two", shard("shared"))
    assert board.take() == "running"
    for _ in range(2):
        assert board.withdraw("one", COMPILE, ["running", "shared", "own"]) == ["shared", "own"]
    assert [queue.build for queue in board.queues()] == ["two"]
    assert board.take_all() == ["shared"]
    assert board.end("shared") and board.end("running")
    assert board.story("one") == ["started running", "finished running"]
