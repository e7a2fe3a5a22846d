import base64
import json
import pickle
import subprocess
import sys
from urllib.parse import quote

import pytest

from farm.action import Action, File, Inputs, Result
from farm.board.board import Board
from farm.board.messages import PROTOCOL, Needs, Offer, Outcome, Shard, Ticket, WorkerInfo
from farm.store.redis import RedisBackend
from farm.store.store import Store
from farm.system.redis_client import RedisClient
from tests.faults.farm_under_test import ONE, POSTS_AT_ONCE, TWO, logged
from tests.harness import free_port, wait_for
from tests.marks import slow_cases

# Both ends are searched for, since a URL that is cut in the wrong place shows only a part.
PASSWORD = "xyzzy@/:#?% é&plugh"
QUOTED = quote(PASSWORD, safe="")
SHELVES = ("blobs", "results", "history", "builds", "journals", "marks")


def assert_no_secret(text):
    assert "xyzzy" not in text and "plugh" not in text


def certificate(folder, name):
    paths = folder / f"{name}.crt", folder / f"{name}.key"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=farm"
    request += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *request.split(), "-out", paths[0], "-keyout", paths[1]], check=True)
    return paths


def guarded_redis(site, kind):
    """A Redis that lets in only who has the password, and its URL."""
    if kind == "tls":
        port, (crt, key) = free_port(), certificate(site.folder, "server")
        files = ["--tls-cert-file", crt, "--tls-key-file", key, "--tls-ca-cert-file", crt]
        server = site.redis("--tls-port", port, *files)
        url = f"rediss://:{QUOTED}@127.0.0.1:{port}/0?ssl_ca_certs={crt}&ssl_certfile={crt}&ssl_keyfile={key}"
    elif kind == "socket":
        server = site.redis("--unixsocket", site.folder / "redis.sock")
        url = f"unix://{site.folder}/redis.sock?db=2&password={QUOTED}"
    else:
        server = site.redis()
        url = f"redis://{'builder' * (kind == 'acl')}:{QUOTED}@127.0.0.1:{server.port}/3"
    rules = ["on", f">{PASSWORD}", "~farm:*", "+@all", "-@dangerous"]
    server.client.execute_command("ACL", "SETUSER", "builder", *rules)
    server.client.config_set("requirepass", "another" if kind == "acl" else PASSWORD)
    return server, url


@pytest.mark.parametrize("kind", ["acl", "tls", *slow_cases("password", "socket")])
def test_a_guarded_redis_serves_a_build_and_its_secret_shows_nowhere(site, cv, gate, kind):
    server, url = guarded_redis(site, kind)
    site.env |= {"FARM_REDIS_URL": url, "FARM_LOG_LEVEL": "debug"}
    gate.hold("a")
    gate.spoil("a", "env")
    worker = site.worker("a", "--soc", cv.soc)
    build = site.start("submit", "--tree", cv.tree, "--ops", ONE, "--json")
    gate.call(1)
    assert_no_secret(str([process.cmdline() for process in site.leftovers() if process.name() != "flock"]))
    gate.release()
    build.wait()
    cv.check("--ops", ONE)
    assert_no_secret(build.output + worker.output)
    if kind == "acl":
        # A worker does without the channel, and says what that costs. INFO only tells the version.
        assert all(one["reason"] == "channel" or one["object"] == "info" for one in server.client.acl_log())

    store = Store(RedisBackend(RedisClient(url, retry_seconds=0)))
    for namespace in SHELVES:
        assert_no_secret(
            str(store.load(namespace, [entry.key for entry in store.backend.entries(namespace)]))
        )
    server.stop()
    logged(worker, "redis_away")
    assert_no_secret(worker.output)


def test_a_refused_login_or_certificate_is_explained_without_the_secret(site, cv):
    server, url = guarded_redis(site, "tls")
    stranger, _ = certificate(site.folder, "stranger")
    place = f"127.0.0.1:{server.port}/0"
    cases = [
        (f"redis://:{QUOTED}x@{place}", 3, "refused access"),
        (f"redis://:xyzzy plugh@{place}", 3, "refused access"),
        (f"redis://{place}", 3, "refused access"),
        (
            url.replace(f"ssl_ca_certs={site.folder}/server.crt", f"ssl_ca_certs={stranger}"),
            3,
            "certificate that is refused",
        ),
        (f"redis://:{PASSWORD}@{place}", 2, "percent-encoded"),
        (f"http://:{QUOTED}@{place}", 2, "must start with redis://"),
    ]
    for given, code, words in cases:
        said = site.farm("submit", "--tree", cv.tree, "--ops", ONE, "--json", code=code, FARM_REDIS_URL=given)
        assert words in said.stderr
        assert_no_secret(said.output)


def test_a_worker_refuses_actions_whose_paths_leave_the_sandbox(site, farm):
    farm.worker("a")
    store, target = Store(RedisBackend(farm.board.client)), site.folder / "escaped"
    text, empty = store.put(b"text", Inputs().encode())
    climbing = f"{'../' * 20}{target}"
    ways = [
        {"texts": {climbing: "text"}},
        {"texts": {str(target): "text"}},
        {"watched": {climbing: text}},
        {"cwd": climbing},
        {"outputs": ["../*"]},
        {"inputs": store.put(json.dumps({"files": {climbing: {"digest": text}}}).encode())[0]},
        {"inputs": store.put(json.dumps({"folders": [climbing]}).encode())[0]},
    ]
    plain = Action(kind="job", name="job", args=("true",), inputs=empty).model_dump(mode="json")
    digests = store.put(*(json.dumps(plain | way).encode() for way in ways))
    tickets = [Ticket(id=digest, action=digest, name="job", timeout=60, cache="off") for digest in digests]
    board = Board(farm.board.client, lease=3600)
    board.open("build", "interactive", fail_fast=False)
    board.post("build", [Shard(tickets=tickets, needs=Needs(kind="job"), rank=0, memory=0)])

    def outcomes():
        return [event.outcome for event in board.events("build", "0", 1)[0] if event.outcome]

    wait_for(lambda: len(outcomes()) == len(ways))
    assert all("could leave its folder" in outcome.message for outcome in outcomes())
    assert not target.exists()


def test_an_output_that_links_out_of_the_sandbox_is_refused(site, farm, cv, gate):
    farm.worker("a")
    moved = site.folder / "moved"
    gate.spoil("a", f'$compiler "$@"; o=$(find .. -name "*.o"); mv $o {moved}; ln -s {moved} $o; exit')
    assert "is a link that leaves the sandbox" in farm.submit(ONE).wait(1).stdout
    assert not list(cv.root.rglob("*.o"))


def test_a_coordinator_refuses_a_result_whose_path_leaves_the_output_root(site, farm):
    build, store = farm.submit(ONE, **POSTS_AT_ONCE), Store(RedisBackend(farm.board.client))
    (queue,) = wait_for(farm.board.queues)
    farm.board.heartbeat(WorkerInfo(name="w", protocol=PROTOCOL, tags=list(queue.needs.tags)), [])
    claim = farm.board.claim(Offer(worker="w", beside_slots=False), "token")
    ticket, (blob,) = claim.leases[0].ticket, store.put(b"text")
    result = Result(
        action=ticket.action, outputs={}, log=blob, opened_watched=True, worker="w", seconds=1, memory=1
    ).model_copy(update={"outputs": {f"out/{'../' * 20}{site.folder}/escaped": File(digest=blob)}})
    farm.board.finish(ticket.id, "token", Outcome.model_construct(result=result), {})
    assert "could leave its folder" in build.wait(3).stderr

    # The same result, found in the cache.
    store.put_results([(store.get_model(Action, ticket.action), result)])
    farm.board.leave("w", "")
    farm.worker("a")
    farm.finish(farm.submit(ONE), ONE)
    assert not (site.folder / "escaped").exists()


def test_messages_are_json_and_a_pickle_is_never_loaded(site, farm):
    class Marker:
        def __reduce__(self):
            return open, (str(site.folder / "unpickled"), "w")

    build = farm.submit(ONE, **POSTS_AT_ONCE)
    (queue,) = wait_for(lambda: farm.keys("queue:*"))
    message = json.loads(farm.redis.client.lindex(queue, 0))
    assert message["content-type"] == "application/json" and json.loads(base64.b64decode(message["body"]))
    pickled = {
        "content-type": "application/x-python-serialize",
        "content-encoding": "binary",
        "body": base64.b64encode(pickle.dumps(Marker())).decode(),
    }
    farm.redis.client.lpush(queue, json.dumps(message | pickled))
    farm.worker("a")
    farm.finish(build, ONE)
    wait_for(lambda: not farm.redis.client.exists(queue))
    farm.finish(farm.submit(TWO), TWO)
    assert not (site.folder / "unpickled").exists()


def test_a_worker_and_a_coordinator_of_different_protocols_refuse_each_other(site, farm, cv, gate):
    later = "from farm.board import messages; messages.PROTOCOL += 1; from farm.cli.main import main; main()"
    worker = site.spawn([sys.executable, "-c", later, "worker", "--name", "a", "--soc", cv.soc])
    logged(worker, "worker_started")
    said = farm.submit(ONE).wait(3).stdout
    assert f"a: speaks protocol {PROTOCOL + 1}, not {PROTOCOL}; install one release" in said
    logged(worker, "build_refused")
    assert not gate.calls
