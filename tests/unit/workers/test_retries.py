import pytest

from farm.action import Result
from farm.board.messages import PROTOCOL, Claim, Lease, Needs, Outcome, Ticket, WorkerInfo
from farm.journal import Attempt
from workers.retries import next_attempt, suspects

DIGEST = "0" * 64
TICKET = Ticket(id="t", action=DIGEST, name="Add", timeout=1, cache="use")
OK = Outcome(
    result=Result(
        action=DIGEST, outputs={}, log=DIGEST, opened_watched=False, worker="a", seconds=1, memory=1
    )
)


def lease_after(*earlier):
    attempts = [Attempt(worker=worker, fault=fault, message="it broke") for worker, fault in earlier]
    return Lease(ticket=TICKET, attempts=attempts)


def retry_on_a(fault, *earlier, others="b", peak=0, message="it broke", **other):
    needs = Needs(kind="compile", tags=("soc:x",), avoid=tuple(worker for worker, _ in earlier))
    claim = Claim(
        token="", build="", needs=needs, memory=100, interactive=True, leases=[lease_after(*earlier)]
    )
    roster = [WorkerInfo(name="a", protocol=PROTOCOL, slots=1, tags=["soc:x"])]
    roster += [roster[0].model_copy(update={"name": name, **other}) for name in others]
    return next_attempt(
        Outcome(fault=fault, message=message, memory=peak), claim, claim.leases[0], "a", lambda: roster
    )


@pytest.mark.parametrize("fault", ["source", "timeout", "missing", "crash"])
def test_these_faults_are_never_retried(fault):
    assert retry_on_a(fault) is None


def test_a_kill_gets_three_attempts_even_on_a_lone_host():
    assert retry_on_a("killed", ("a", "killed"), ("b", "lost"), others="")
    assert retry_on_a("killed", ("a", "killed"), ("b", "killed")) is None


def test_damaged_inputs_get_three_attempts_even_on_a_lone_host():
    assert retry_on_a("damaged", ("a", "damaged"), others="").memory == 100
    assert retry_on_a("damaged", ("a", "damaged"), ("a", "damaged")) is None


def test_a_kill_doubles_the_larger_of_the_reservation_and_the_peak():
    assert [retry_on_a("killed", peak=peak).memory for peak in (10, 300)] == [200, 600]


@pytest.mark.parametrize("fault", ["header", "unexplained", "unloadable", "host", "store"])
def test_a_fault_that_may_be_the_hosts_moves_only_to_another_suitable_host(fault):
    assert retry_on_a(fault).needs.avoid == ("a",)
    assert retry_on_a(fault, others="") is None
    assert retry_on_a(fault, paused="drained") is None
    assert retry_on_a(fault, paused="quarantined: why", quarantined=True) is None
    assert retry_on_a(fault, tags=["soc:y"]) is None


@pytest.mark.parametrize("fault", ["header", "host"])
def test_it_is_tried_on_three_hosts_at_most(fault):
    assert retry_on_a(fault, ("b", fault), others="bc").needs.avoid == ("a", "b")
    assert retry_on_a(fault, ("b", fault), ("c", fault), others="bcd") is None


def test_of_two_hosts_the_likelier_tries_again_only_if_they_failed_differently():
    assert retry_on_a("unexplained", ("b", "unexplained"), message="it broke (tiling key 3)") is None
    assert retry_on_a("header", ("b", "unexplained"), message="no cstdint").needs.avoid == ("a",)
    assert retry_on_a("unexplained", ("b", "header"), message="it exited 1").needs.avoid == ("b",)


def test_only_a_success_elsewhere_casts_suspicion_and_only_for_some_faults():
    lease = lease_after(("a", "unexplained"), ("b", "unloadable"), ("c", "killed"), ("d", "lost"))
    suspected = suspects(OK, lease, "toolkit", "a")
    assert list(suspected) == ["b"] and suspected["b"].ticket.cache == "off"
    assert not suspects(Outcome(fault="unexplained"), lease, "toolkit", "a")


@pytest.mark.parametrize(
    ("said", "is_the_systems"),
    [
        ("a.h:1:1: fatal error: 'cstdint' file not found", True),
        ("a.h:1:1: fatal error: bits/c++config.h: No such file or directory", True),
        ("a.h:1:1: fatal error: 'stdint.h' file not found (tiling key 2)", True),
        ("/usr/include/c++/12/tuple:9:1: error: no member named 'x'", True),
        ("a.h:1:1: fatal error: 'add_tilling.h' file not found", False),
        ("a.h:1:1: fatal error: ../common/math.h: No such file or directory", False),
    ],
)
def test_only_a_system_header_is_worth_a_wait_for_a_busy_host_or_a_suspicion(said, is_the_systems):
    assert retry_on_a("header", message=said)
    assert bool(retry_on_a("header", message=said, busy=1)) == is_the_systems
    lease = Lease(ticket=TICKET, attempts=[Attempt(worker="b", fault="header", message=said)])
    assert bool(suspects(OK, lease, "toolkit", "a")) == is_the_systems
