"""One worker with several toolkits, which come, change and go while it runs."""

import shutil
import signal

import pytest

from tests.faults.farm_under_test import NO_HEADER, ONE, THREE, TWO, logged
from tests.harness import wait_for
from tests.job_files import contents, output_of, path_with, shell, write_jobs
from tests.nights import manifest_of, write_nightly
from tests.toolkit import Toolkit
from tests.trees import contents as kernels_in
from tests.unit.cann_trees import append, write


class Shelf:
    """A folder of toolkits, as /opt/cann. They share the plan and the log of the tree's own."""

    def __init__(self, site, cv):
        self.folder, self._cv = cv.folder, cv
        self.pattern = f"{cv.folder}/cann-*/set_env.sh"
        # From now on, no command has a toolkit on PATH.
        site.env["PATH"] = site.env["PATH"].replace(f"{cv.home}/bin:", "")
        del site.env["ASCEND_HOME_PATH"]

    def install(self, version, **settings):
        toolkit = Toolkit(self.folder / f"cann-{version}", whole_library=True, **settings)
        toolkit.install(version)
        return toolkit


@pytest.fixture
def gate():
    """Its launcher would stand before every toolkit."""


@pytest.fixture
def shelf(site, cv):
    return Shelf(site, cv)


def releases_in(root):
    return {
        data.partition(b"Version=")[2].partition(b"\n")[0].decode()
        for name, data in kernels_in(root).items()
        if name.endswith(".o")
    }


def versions(farm, name="a"):
    (worker,) = (worker for worker in farm.board.workers() if worker.name == name)
    return [toolkit.rpartition("-")[0] for toolkit in worker.toolkits]


def unserved(farm):
    return " ".join(why for worker in farm.board.workers() for why in worker.unserved.values())


def submit(site, farm, version, ops=ONE, *flags):
    return farm.submit(ops, "--toolkit", version, "--output", site.folder / f"out-{version}", *flags)


def test_one_worker_serves_three_toolkits_at_once_and_takes_up_a_fourth(site, farm, shelf):
    go, three = site.folder / "go", ["8.5.0", "9.1.0", "9.10.0"]
    for version in three:
        shelf.install(version).run_first(f'[ "$1" = --help ] || until [ -e {go} ]; do sleep 0.05; done')
    farm.worker("a", "--toolkits", shelf.pattern, slots=4)
    builds = {name: submit(site, farm, name) for name in ("8", "9.1", "9.10.0")}
    wait_for(lambda: farm.board.workers()[0].busy == 3)

    shelf.install("9.2.0")
    submit(site, farm, "9.2", TWO, "--wait").wait()
    assert releases_in(site.folder / "out-9.2") == {"9.2.0"}
    go.touch()
    for (name, build), version in zip(builds.items(), three, strict=True):
        assert f"\nToolkit: {version}-" in f"\n{build.wait().stdout}"
        assert releases_in(site.folder / f"out-{name}") == {version}
    listing = site.farm("workers").stdout + site.farm("doctor").stdout
    assert all(listing.count(f"{version}-") >= 2 for version in [*three, "9.2.0"])
    assert "several toolkits: 9.1.0-" in submit(site, farm, "9").wait(2).stderr


@pytest.mark.slow
def test_a_toolkit_is_not_served_while_it_is_being_installed_or_is_broken(site, farm, shelf):
    worker = farm.worker("a", "--toolkits", shelf.pattern)
    toolkit, numbers = shelf.install("9.1.0"), iter(range(10**6))
    wait_for(lambda: "being installed" in unserved(farm))
    began = farm.redis.client.zscore("farm:worker-expiry", "a")
    while farm.redis.client.zscore("farm:worker-expiry", "a") < began + 7:
        # No compile reads this folder.
        write(toolkit.home / f"lib64/{next(numbers) % 100}.so", "library")
    launcher = (toolkit.home / "bin/asc_opc").read_text()
    toolkit.run_first("echo 'No module named asc_opc_tool'; exit 1")
    wait_for(lambda: "No module named asc_opc_tool" in unserved(farm))
    assert "toolkit_served" not in worker.stderr and "No module named" in site.farm("workers").stdout
    (toolkit.home / "bin/asc_opc").write_text(launcher)
    wait_for(lambda: versions(farm) == ["9.1.0"])


def test_a_toolkit_that_goes_or_changes_harms_no_other_build_and_keeps_its_own(site, farm, cv, shelf):
    go, toolkits = site.folder / "go", {one: shelf.install(one) for one in ("9.1.0", "9.2.0", "9.3.0")}
    for toolkit in toolkits.values():
        toolkit.run_first(f'[ "$1" = --help ] || until [ -e {go} ]; do sleep 0.05; done')
    site.env["FARM_WORKER_GRACE"] = "3"
    farm.worker("a", "--toolkits", shelf.pattern, slots=3)
    builds = {version: submit(site, farm, version, THREE) for version in toolkits}

    def chosen():
        running = site.farm("status", "--json").json["builds"]
        return {site.farm("status", one["build"], "--json").json["toolkit"] for one in running} - {None}

    wait_for(lambda: len(chosen()) == 3)
    toolkits["9.2.0"].set_env.unlink()
    shutil.rmtree(toolkits["9.3.0"].home)
    wait_for(lambda: versions(farm) == ["9.1.0"])
    assert "No worker has" in farm.submit(ONE, "--toolkit", "9.2.0").wait(3).stderr
    go.touch()
    assert "no worker has soc ascend950, toolkit 9.3.0-" in builds.pop("9.3.0").wait(3).stdout
    for version, build in builds.items():
        build.wait()
        assert releases_in(site.folder / f"out-{version}") == {version}
    wait_for(lambda: len(farm.board.workers()[0].tagged("toolkit")) == 1)


def test_a_worker_starts_without_its_first_toolkit_and_keeps_a_retired_one_while_redis_is_empty(
    site, farm, shelf
):
    go, toolkit = site.folder / "go", shelf.install("9.2.0")
    toolkit.run_first(f'[ "$1" = --help ] || until [ -e {go} ]; do sleep 0.05; done')
    farm.worker("a", "--toolkits", shelf.pattern, "--toolkit-env", shelf.folder / "cann-9.1.0/set_env.sh")
    wait_for(lambda: "cann-9.1.0/set_env.sh" in unserved(farm))
    build = submit(site, farm, "9.2", TWO)
    wait_for(lambda: farm.board.workers()[0].busy)
    toolkit.set_env.unlink()
    wait_for(lambda: farm.board.workers()[0].retired)
    build.signal(signal.SIGSTOP)
    farm.redis.client.flushall()
    wait_for(farm.board.workers)
    began = farm.redis.client.zscore("farm:worker-expiry", "a")
    wait_for(lambda: farm.redis.client.zscore("farm:worker-expiry", "a") > began + 2)
    assert farm.board.workers()[0].retired
    build.signal(signal.SIGCONT)
    go.touch()
    build.wait()


def test_a_broken_toolkit_is_quarantined_alone(site, farm, cv, shelf):
    shelf.install("9.1.0").run_first(f"grep -q /a.runs/ /proc/self/mountinfo && {{ {NO_HEADER}; }}")
    shelf.install("9.2.0")
    a = farm.worker("a", "--toolkits", shelf.pattern)
    farm.worker("b", "--toolkits", shelf.folder / "cann-9.1.0/set_env.sh")
    submit(site, farm, "9.1", THREE).wait()
    logged(a, "quarantined for 9.1.0-")
    # Any wait for another worker would outlast the test.
    assert submit(site, farm, "9.2", TWO, "--json").wait().json["counts"]["built"] == 2
    (worker, _) = site.farm("workers", "--json").json["workers"]
    assert [toolkit[:5] for toolkit in worker["quarantines"]] == ["9.1.0"]


@pytest.mark.slow
def test_a_compiler_of_one_toolkit_is_not_offered_for_another(site, farm, shelf):
    shelf.install("8.0.0", compilers=["opc"])
    shelf.install("9.1.0")
    farm.worker("a", "--toolkits", shelf.pattern)
    assert "compiler asc_opc. Start such a worker" in submit(site, farm, "8").wait(3).stdout


@pytest.mark.parametrize("is_remote", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_each_tree_of_a_night_and_each_job_chooses_its_toolkit(site, cv, shelf, is_remote):
    for version in ("9.1.0", "9.2.0", "9.3.0"):
        shelf.install(version)
    site.env["FARM_TOOLKITS"] = shelf.pattern
    if is_remote:
        site.redis()
        site.worker("a", "--soc", cv.soc)
    other = shutil.copytree(cv.tree, site.folder / "other")
    (cache := other / "build/CMakeCache.txt").write_text(cache.read_text().replace(str(cv.tree), str(other)))
    show = 'cat "$ASCEND_HOME_PATH/compiler/version.info" > version'
    job = shell("show-{cann}", show, matrix={"cann": ["9.1", "9.3"]}, toolkit="{cann}", outputs=["version"])
    jobs = write_jobs(site.folder / "jobs/jobs.toml", job)
    common = {"socs": [cv.soc], "ops": [ONE], "prepare": show}
    # The second tree gets ahead, which must not change the order of any list.
    late = f"until test -d {other}/build/binary/{cv.soc}; do sleep 0.05; done; {show}"
    first = {**common, "path": cv.tree, "toolkit": "9.1", "prepare": late}
    trees = first, {**common, "path": other, "toolkit": "9.2"}
    night = site.farm("nightly", write_nightly(site.folder, *trees, jobs=[jobs]), "--json").json
    run = site.folder / night["run"]
    assert [toolkit[:5] for toolkit in night["toolkits"]] == ["9.1.0", "9.2.0", "9.3.0"]
    assert [cell["toolkit"] for cell in manifest_of(run)["cells"]] == night["toolkits"][:2]
    assert manifest_of(run)["toolkit"] == night["toolkit"] == night["toolkits"][0]
    assert night["outputs"][:2] == [f"{tree}/build/binary/{cv.soc}/bin" for tree in (cv.tree, other)]
    for tree, version in ((cv.tree, "9.1.0"), (other, "9.2.0")):
        assert releases_in(tree / "build/binary") == {version} and version in (tree / "version").read_text()
    shown = {"show-9.1/version": b"Version=9.1.0\n", "show-9.3/version": b"Version=9.3.0\n"}
    assert contents(run / "jobs/jobs", "version") == shown
    site.farm("run", jobs)
    assert contents(output_of(jobs), "version") == shown


def test_a_night_that_builds_fewer_cells_has_not_changed_its_toolkits(site, cv, shelf):
    shelf.install("9.1.0")
    second = shelf.install("9.2.0")
    site.env["FARM_TOOLKITS"] = shelf.pattern
    broken = site.folder / "broken"
    prepare = f'! grep -qs "$FARM_TOOLKIT" {broken}'
    tree = {"path": cv.tree, "socs": [cv.soc], "ops": [ONE], "prepare": prepare, "toolkits": ["9.1", "9.2"]}
    command = ("nightly", write_nightly(site.folder, tree), "--json")
    first = site.farm(*command).json
    assert site.farm(*command, "--only", "*@9.2:*").json["toolkit_change"] is None
    for failing in ("9.2", "9.1 9.2"):
        broken.write_text(failing)
        assert site.farm(*command, code=1).json["toolkit_change"] is None

    broken.unlink()
    second.install("9.2.1")
    part = site.farm(*command, "--only", "*@9.2:*").json
    assert part["toolkit_change"] == {"before": first["toolkits"][1], "now": part["toolkit"]}


def test_a_host_with_several_toolkits_must_be_told_which(site, cv, shelf):
    shelf.install("9.1.0")
    site.env["FARM_TOOLKITS"] = shelf.pattern
    command = ("submit", "--tree", cv.tree, "--ops", ONE)
    assert "Toolkit: 9.1.0-" in site.farm(*command).stdout
    shelf.install("9.2.0")
    assert "several toolkits: 9.1.0, 9.2.0. Choose one with --toolkit" in site.farm(*command, code=2).stderr
    assert (
        "asks for toolkit 8, but this host has 9.1.0, 9.2.0"
        in site.farm(*command, "--toolkit", 8, code=2).stderr
    )
    # What the second lacks must not come from the one that this shell has sourced.
    (shelf.folder / "cann-9.2.0/bin/asc_opc").unlink()
    assert "this host has 9.1.0-" in site.farm(*command, "--toolkit", "9.2", code=2, **cv.env).stderr


def test_a_listed_toolkit_builds_although_that_of_toolkit_env_is_gone(site, cv, shelf):
    shelf.install("9.2.0")
    site.env |= {"FARM_TOOLKITS": shelf.pattern, "FARM_TOOLKIT_ENV": str(site.folder / "gone/set_env.sh")}
    site.farm("submit", "--tree", cv.tree, "--ops", ONE, "--toolkit", "9.2")
    assert releases_in(cv.root) == {"9.2.0"}


@pytest.fixture
def host(site, shelf):
    """Gives the variables of a host whose bisheng finds its own <cstdint>, and that header."""

    def make(name, text):
        header = write(site.folder / f"{name}-headers/include/cstdint", text)
        return {"PATH": f"{site.env['PATH']}:{header.parent}"}, header

    reporter = ["sh", "-c", 'exec g++ -isystem "${PATH##*:}" "$@"', "g++"]
    site.env["FARM_TOOLKIT_ENV"] = str(shelf.install("9.1.0", reports_headers=reporter).set_env)
    return make


def test_each_soc_and_each_job_gets_workers_whatever_headers_the_others_have(site, farm, cv, host):
    (small, _), (large, _) = host("a", "// one"), host("b", "// two")
    cv.add_for("ascend910b", "Other")
    farm.worker("a", "--label", "small", **small)
    site.worker("b", "--soc", "ascend910b", "--slots", 4, **large)
    build = farm.submit(f"{ONE},Other", "--soc", f"{cv.soc},ascend910b", "--json", **large).wait().json
    assert sorted(build["toolkits"]) == sorted({worker.toolkits[0] for worker in farm.board.workers()})
    assert len(build["toolkits"]) == build["counts"]["built"] == 2
    everywhere = shell("all", 'test -n "$ASCEND_HOME_PATH"', requires=["cann"], on="every-host")
    jobs = write_jobs(
        site.folder / "jobs/jobs.toml", everywhere, shell("one", "true", requires=["cann", "small"])
    )
    assert site.farm("run", jobs, "--json", **large).json["counts"]["built"] == 3
    assert "the build used toolkit" not in site.farm("repro", "last", "one", "repro", **large).stderr
    assert "headers differ" not in site.farm("doctor", **small).stdout


def test_a_submitter_with_no_headers_waits_for_those_of_the_first_worker(site, farm, host):
    build = farm.submit(ONE, "--wait", "--json", PATH=path_with(site, "g++", "exit 0"))
    logged(build, "Waiting for a worker")
    farm.worker("a", **host("a", "// one")[0])
    assert "+" in build.wait().json["toolkit"]


def test_the_hosts_headers_are_part_of_the_id_and_a_submitter_may_differ_in_them(site, farm, cv, host):
    (small, _), (large, header), (own, _) = host("a", "// one"), host("b", "// two"), host("own", "// three")
    farm.worker("a", **small)
    b = farm.worker("b", slots=2, **large)
    ids = {worker.name: worker.toolkits[0] for worker in farm.board.workers()}
    assert ids["a"] != ids["b"] and ids["a"].split("+")[0] == ids["b"].split("+")[0]
    assert farm.submit(ONE, "--json", **own).wait().json["toolkit"] == ids["b"]
    said = site.farm("doctor", **own).stdout
    assert f"builds use only the workers of {ids['b']}" in said and f"{ids['a']} on a" in said

    for name in ids:
        site.farm("drain", name)
    wait_for(lambda: all(worker.paused for worker in farm.board.workers()))
    assert farm.submit(ONE, "--json", "--wait", **own).wait().json["counts"]["cached"] == 1
    site.farm("resume", "b")

    append(header, " changed")
    wait_for(lambda: b.stderr.count("toolkit_served") == 2)
    wait_for(lambda: farm.board.workers()[1].toolkits)
    assert farm.submit(ONE, "--json", **own).wait().json["counts"]["built"] == 1
    for name, env in (("c", small), ("d", large)):
        farm.worker(name, slots=2, FARM_IGNORE_HOST_HEADERS="true", **env)
    assert farm.submit(ONE, "--json", **own).wait().json["toolkit"] == ids["a"].split("+")[0]


def test_a_header_that_a_source_looks_for_with_a_macro_of_the_toolkit_is_an_input(site, cv, shelf):
    toolkit = shelf.install("9.1.0").source(site)
    write(toolkit.home / "include/macros.h", "#define HAS __has_include\n")
    append(cv.source_of(ONE), "#if HAS(<tuning.h>)\n#endif\n")
    for _ in range(2):
        assert site.farm("submit", "--tree", cv.tree, "--ops", ONE, "--json").json["counts"]["built"] == 1
        write(cv.tree / "build/tbe/ascendc/common/tuning.h", "// new")


@pytest.mark.parametrize("has_toolkit", [True, False], ids=["own toolkit", "the workers'"])
def test_a_header_that_only_the_toolkit_names_is_an_input(site, farm, cv, shelf, has_toolkit):
    toolkit = shelf.install("9.1.0", forced_header="include/kernel_operator.h")
    write(
        toolkit.home / "include/kernel_operator.h",
        '#if __has_include("tuning.h")\n#include "tuning.h"\n#endif\n',
    )
    farm.worker("a", "--toolkit-env", toolkit.set_env)
    env = {"FARM_TOOLKIT_ENV": toolkit.set_env} if has_toolkit else {}
    cv.home = toolkit.home
    for text in (None, "// one", "// two"):
        if text:
            write(cv.tree / "build/tbe/ascendc/common/tuning.h", text)
        assert farm.submit(ONE, "--json", **env).wait().json["counts"]["built"] == 1
        cv.check("--ops", ONE)
