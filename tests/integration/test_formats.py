"""What version 1 wrote still opens whole. Never regenerate formats_v1.json: a new format gets a new file."""

import json
from pathlib import Path

import pytest
import zstandard

from farm.action import Action, Inputs
from farm.publish.published import published_operators
from farm.store.caches import Caches
from farm.store.directory import DirectoryBackend
from farm.store.history import History
from farm.store.journals import Journals
from farm.store.reader import Query
from farm.store.redis import RedisBackend
from farm.store.store import Store
from farm.system.redis_client import RedisClient

V1 = json.loads(Path(__file__).with_name("formats_v1.json").read_text())


def encoded(value):
    return (value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))).encode()


def packed_entries():
    for namespace, values in V1["store"].items():
        for key, value in values.items():
            yield namespace, key, zstandard.compress(encoded(value))


@pytest.fixture(params=["directory", "redis"])
def store(request, site):
    """Laid out without the back ends' help, so that their layout is checked too."""
    if request.param == "directory":
        for namespace, key, data in packed_entries():
            path = site.folder / "store/v1" / namespace / key[:2] / key
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        return Store(DirectoryBackend(site.folder / "store"))
    server = site.redis()
    for namespace, key, data in packed_entries():
        server.client.hset(f"farm:store:v1:{namespace}:{key}", mapping={"size": len(data), "0": data})
        server.client.zadd(f"farm:store:v1:{namespace}", {key: 1})
    return Store(RedisBackend(RedisClient(server.url, retry_seconds=5)))


def only(namespace):
    (value,) = V1["store"][namespace].values()
    return value


def as_read(model):
    return model.model_dump(mode="json", exclude_unset=True)


def test_a_store_of_version_1_opens_whole(store):
    history = History(Caches(store, Path())).of("ascend910b", "Add")
    assert as_read(history) == only("history")
    action = store.get_model(Action, history.runs["Add_1"].action)
    assert as_read(action) == V1["store"]["blobs"][action.key]
    assert as_read(store.get_model(Inputs, action.inputs)) == V1["store"]["blobs"][action.inputs]
    (result,) = store.look_up([Query.of(action)])
    assert json.loads(result.encode()) == only("results")
    assert list(store.get_blobs(result.blobs)) == [b"log\n", b"object\n"]

    journals = Journals(store)
    journal = journals.read(journals.find("last"))
    assert as_read(journal.build) == only("builds")
    assert [as_read(step) for step in journal.steps.values()] == only("journals")["steps"]
    assert [as_read(target) for target in journal.targets] == only("journals")["targets"]


def test_a_provenance_note_of_version_1_opens_whole(tmp_path):
    ((name, note),) = V1["output root"].items()
    (tmp_path / name).parent.mkdir(parents=True)
    (tmp_path / name).write_bytes(encoded(note))
    entry, origin = published_operators(tmp_path, "ascend910b")["add"]
    assert (entry.source, origin.type, origin.list_name, origin.sources) == tuple(
        note[key] for key in ("tree", "type", "list_name", "sources")
    )
