import os

import pytest

from farm.action import Action, File, Inputs
from farm.store.directory import DirectoryBackend
from farm.store.store import Store
from workers.execute.input_cache import InputCache
from workers.execute.installation import Installation
from workers.execute.run_folders import RunFolder
from workers.execute.sandbox import Failed, Sandbox

ACTION = Action(kind="compile", name="k", args=(), inputs="0" * 64)
HOST = Installation({})


@pytest.fixture
def store(tmp_path):
    return Store(DirectoryBackend(tmp_path / "store"))


@pytest.fixture
def cache(store, tmp_path):
    return InputCache(store, tmp_path / "inputs", 1 << 20)


def inputs(store, links=(), **texts):
    files = {name: File(digest=store.put(text.encode())[0]) for name, text in texts.items()}
    return Inputs(files=files, links=dict(links))


def test_a_reused_sandbox_keeps_only_untouched_copies_of_what_it_needs(store, cache, tmp_path):
    folder = RunFolder(tmp_path / "run")
    sandbox = Sandbox(ACTION, folder, HOST)
    sandbox.fill(
        inputs(store, {"b": "a"}, a="1", b="1", kept="2", spoiled="3", gone="4"), cache, writable=False
    )
    kept = (sandbox.root / "kept").stat()
    (sandbox.root / "spoiled").chmod(0o644)
    (sandbox.root / "spoiled").write_text("x")
    Sandbox(ACTION, folder, HOST).fill(
        inputs(store, a="1", b="1", kept="2", spoiled="3"), cache, writable=False
    )
    assert "".join(path.read_text() for path in sorted(sandbox.root.iterdir())) == "1123"
    assert not (sandbox.root / "a").samefile(sandbox.root / "b")
    assert (sandbox.root / "kept").stat().st_ctime_ns == kept.st_ctime_ns


@pytest.mark.parametrize("spoil", [os.unlink, lambda path: os.truncate(path, 0)], ids=["deleted", "cut"])
def test_an_input_that_is_spoiled_while_the_sandbox_is_filled_is_noticed(store, cache, tmp_path, spoil):
    copy = cache.copy
    cache.copy = lambda digests: (copy(digests), spoil(*digests))
    with pytest.raises(Failed, match="while it was copied") as failure:
        Sandbox(ACTION, RunFolder(tmp_path / "run"), HOST).fill(inputs(store, a="1"), cache, writable=False)
    assert failure.value.fault == "damaged"
