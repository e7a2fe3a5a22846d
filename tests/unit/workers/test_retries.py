import pytest

from farm.action import Result
from farm.board.messages import PROTOCOL, Claim, Lease, Needs, Outcome, Ticket, WorkerInfo
from farm.journal import Attempt
from workers.retries import hosts_proved_faulty, next_attempt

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


def retry_on_a(fault, *earlier, others="b", peak=0, **other):
    needs = Needs(kind="compile", tags=("soc:x",), avoid=tuple(worker for worker, _ in earlier))
    claim = Claim(token="", needs=needs, memory=100, interactive=True, leases=[lease_after(*earlier)])
    roster = [WorkerInfo(name="a", protocol=PROTOCOL, tags=["soc:x"])]
    roster += [roster[0].model_copy(update={"name": name, **other}) for name in others]
    return next_attempt(Outcome(fault=fault, memory=peak), claim, claim.leases[0], "a", lambda: roster)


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


@pytest.mark.parametrize("fault", ["unexplained", "unloadable", "host", "store"])
def test_a_fault_that_may_be_the_hosts_moves_only_to_another_suitable_host(fault):
    assert retry_on_a(fault).needs.avoid == ("a",)
    assert retry_on_a(fault, others="") is None
    assert retry_on_a(fault, paused="drained") is None
    assert retry_on_a(fault, tags=["soc:y"]) is None


def test_a_suspect_failure_gets_one_second_opinion_and_a_full_disk_two():
    assert retry_on_a("unexplained", ("b", "unloadable"), others="bc") is None
    assert retry_on_a("host", ("b", "host"), others="bc").needs.avoid == ("a", "b")
    assert retry_on_a("host", ("b", "host"), ("c", "host"), others="bcd") is None


def test_only_a_success_elsewhere_convicts_and_only_of_a_suspect_failure():
    lease = lease_after(("a", "unexplained"), ("b", "unloadable"), ("c", "killed"), ("d", "lost"))
    convicted = hosts_proved_faulty(OK, lease, "a")
    assert list(convicted) == ["b"] and convicted["b"].ticket.cache == "off"
    assert not hosts_proved_faulty(Outcome(fault="unexplained"), lease, "a")
