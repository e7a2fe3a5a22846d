import shutil
from pathlib import Path

import pytest

from tests.nights import changes, write_nightly

pytestmark = [pytest.mark.conformance, pytest.mark.timeout(3600)]


def test_the_second_night_reports_just_the_planted_failure(site, unpack):
    entries = math, nn, cv = [unpack(name) for name in ("math-ascend950", "nn-ascend910b", "cv-ascend950")]
    # The compiler on PATH is the last entry's, and it replays only the recordings beside it.
    for entry in (math, nn):
        shutil.copytree(entry.folder / "recorded", cv.folder / "recorded", dirs_exist_ok=True)
    names = ("math", "nn", "cv")
    trees = [
        {
            "name": name,
            "path": entry.tree,
            "socs": [entry.soc],
            "package": f'touch "$FARM_NIGHTLY_RUN/{name}.pkg"',
        }
        for name, entry in zip(names, entries, strict=True)
    ]
    file = write_nightly(site.folder, *trees, on_failure="cat > alert.txt")

    first = Path(site.start("nightly", file, "--json").wait(patience=3000).json["run"])
    assert {path.stem for path in first.glob("*.pkg")} == set(names)
    for entry in entries:
        entry.check()

    kernel = min((nn.root / nn.soc / "foreach_abs").glob("*.o")).stem
    for source in nn.tree.rglob("foreach_abs.cpp"):
        source.write_bytes(source.read_bytes() + b"// edited\n")
    cv.control({"match": f"^{kernel}$", "do": "fail"})
    summary = site.farm("nightly", file, "--json", code=1).json

    assert changes(summary) == {"newly_failing": {("nn:ascend910b", kernel)}}
    assert [failure["name"] for failure in summary["failures"]] == [kernel]
    assert {path.stem for path in Path(summary["run"]).glob("*.pkg")} == {"math", "cv"}
    assert (site.folder / "archive/latest").resolve() == first
    assert "undeclared identifier" in (site.folder / "alert.txt").read_text()
