"""What Celery's own tools show of a farm, and what their commands do to it, under the deployed ACL."""

import hashlib
import re
import sys
from pathlib import Path

import pytest

from tests.faults.farm_under_test import DIAGNOSTIC, LEASE, ONE, THREE, logged
from tests.harness import wait_for

RULES = (Path(__file__).parents[2] / "deploy/redis.acl").read_text().splitlines()[-1].split()[1:]


@pytest.fixture
def celery(site, farm):
    rules = (rule.replace("PASSWORD_SHA256", hashlib.sha256(b"secret").hexdigest()) for rule in RULES)
    farm.redis.client.execute_command("ACL", "SETUSER", *rules, "&*")
    site.env |= {
        "FARM_REDIS_URL": farm.redis.url.replace("//", "//farm:secret@"),
        "FARM_CELERY_EVENTS": "true",
    }
    return lambda *args, **env: site.spawn(
        [sys.executable, "-um", "celery", "-A", "workers.app", *args], **env
    )


def ask(celery, *args):
    """Asks until the worker answers, which on a busy machine can take longer than Celery waits."""
    answers = (celery(*args[:1], "--json", "-t", 5, "-d", "farm@a", *args[1:]).wait(None) for _ in range(20))
    return next(answer for answer in answers if answer.popen.returncode == 0)


def dumping_events(celery, farm):
    before = farm.redis.client.pubsub_numpat()
    dump = celery("events", "--dump")
    wait_for(lambda: farm.redis.client.pubsub_numpat() > before)
    return dump


def ended(dump, how, task):
    return re.findall(rf"^farm@a .* task {how}: farm\.{task}\(.*", dump.stdout, re.MULTILINE)


def test_the_events_name_each_shard_and_no_empty_wake_up(celery, farm, cv, gate):
    dump = dumping_events(celery, farm)
    farm.worker("a", slots=2)
    farm.finish(farm.submit("IouV2"), "IouV2")
    (listed,) = wait_for(lambda: ended(dump, "succeeded", "output_json"))
    wait_for(lambda: len(ended(dump, "succeeded", "compile")) >= 12)
    compiles = ended(dump, "succeeded", "compile")
    assert sorted(re.search(r"'steps': \['(\w+)'\]", line)[1] for line in compiles) == sorted(cv.started())
    assert all(
        f"'soc': '{cv.soc}', 'target': 'IouV2'" in line and "runtime=" in line for line in [*compiles, listed]
    )
    assert len(compiles) == 12 and dump.stdout.count("task received") == 13

    farm.finish(farm.submit(THREE, "--threads", 1), THREE)
    (shard,) = wait_for(lambda: ended(dump, "succeeded", "compile")[12:])
    assert "'built': 3" in shard
    gate.spoil("a", DIAGNOSTIC)
    farm.submit(ONE).wait(1)
    assert "error: spoiled" in wait_for(lambda: ended(dump, "failed", "compile"))[0]
    assert not farm.redis.client.acl_log()


def test_inspect_shows_a_running_shard_and_no_command_loses_it(celery, farm, cv, gate):
    gate.hold("a")
    worker, build = farm.worker("a"), farm.submit(THREE)
    gate.call(1)
    assert ask(celery, "inspect", "ping").json == {"farm@a": {"ok": "pong"}}
    queues = [queue["name"] for queue in ask(celery, "inspect", "active_queues").json["farm@a"]]
    (task,) = ask(celery, "inspect", "active").json["farm@a"]
    assert (task["name"], task["kwargs"]["target"]) == ("farm.compile", THREE)
    assert task["delivery_info"]["routing_key"] in [name for name in queues if name.startswith(cv.soc)]
    ask(celery, "control", "revoke", task["id"])
    ask(celery, "control", "terminate", "KILL", task["id"])
    assert "farm drain" in ask(celery, "control", "cancel_consumer", "worker:a").stdout
    celery("purge", "-f", "-Q", ",".join(queues)).wait()
    celery("control", "shutdown").wait(None)
    logged(worker, "stopping")
    gate.release()
    worker.wait(0)
    farm.worker("b")
    farm.finish(build, THREE)
    assert gate.workers == "abb" and not farm.redis.client.acl_log()


def test_a_shard_whose_task_never_starts_goes_back_to_the_board(site, farm, cv):
    revoke_first = (
        "from celery.worker.state import revoked; from farm.board.board import Board\n"
        "claim = Board.claim\n"
        "def revoking(*args):\n"
        "    if (found := claim(*args)) and not revoked: revoked.add(found.token)\n"
        "    return found\n"
        "Board.claim = revoking; from farm.cli.main import main; main()"
    )
    worker = site.spawn([sys.executable, "-c", revoke_first, "worker", "--soc", cv.soc, "--slots", 1])
    logged(worker, "worker_started")
    farm.finish(farm.submit(ONE), ONE)
    assert "task_not_started" in worker.stderr


def test_events_go_on_after_redis_restarts(site, farm, cv):
    site.env["FARM_CELERY_EVENTS"] = "true"
    farm.worker("a")
    farm.redis.stop()
    farm.redis.start()
    farm.let_beat("a", LEASE)
    dump = dumping_events(
        lambda *args: site.spawn([sys.executable, "-um", "celery", "-A", "workers.app", *args]), farm
    )
    farm.finish(farm.submit(ONE), ONE)
    wait_for(lambda: ended(dump, "succeeded", "compile"))


def test_by_default_a_worker_neither_publishes_nor_subscribes(farm):
    farm.worker("a")
    farm.finish(farm.submit(ONE), ONE)
    assert not {"cmdstat_publish", "cmdstat_psubscribe"} & farm.redis.client.info("commandstats").keys()


def test_what_cannot_work_says_why(site, celery, farm):
    assert "set FARM_REDIS_URL" in celery("inspect", "ping", FARM_REDIS_URL="").wait(2).stderr
    assert "farm worker" in celery("worker", "--pool", "solo").wait(1).stderr
    farm.redis.client.execute_command("ACL", "SETUSER", "farm", "resetchannels")
    assert "celery_events needs Redis's channels" in site.farm("worker", code=3).stderr
