import json

import pytest

from farm.cann.inputs.sources import SourceScanner
from farm.cann.tree import find_tree
from farm.store.snapshot import Snapshot
from tests.corpus import unpack_entry


@pytest.mark.parametrize("entry", ["cv-ascend950", "math-ascend950", "nn-ascend910b"])
def test_scan_finds_exactly_the_sources_that_each_compile_read(corpus_folder, tmp_path, entry):
    unpack_entry(corpus_folder, entry, tmp_path / "work")
    tree = find_tree(tmp_path / "work/tree")
    scanner = SourceScanner(tree, Snapshot())
    found, recorded = {}, {}
    for path in (tmp_path / "work/recorded").glob("*.json"):
        sources = scanner.sources(tree.tbe / f"dynamic/{path.stem}.py")
        found[path.stem] = sources.inputs.files.keys() - {sources.script}
        recorded[path.stem] = {
            f"build/tbe/ascendc/{name}" for name in json.loads(path.read_text())["sources"]
        }
    assert len(found) > 30
    assert found == recorded
