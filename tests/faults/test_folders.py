"""Exit 0 means that a folder holds what the build made, and farm deletes nothing that it did not write."""

import json
import shutil
import signal
import sys

import pytest

from tests.harness import FARM, wait_for
from tests.job_files import contents, output_of, shell, write_jobs
from tests.nights import SOC, TAR, latest, night, small_tree, start, write_nightly

WITHOUT_LOCKS = "import fcntl; fcntl.flock = lambda *_: None; from farm.cli.main import main; main()"
ALERT = "cat > alert.txt"


@pytest.fixture
def ops(site):
    return small_tree(site.folder / "ops")


def tree(**keys):
    return {"path": "ops", "socs": [SOC], "package": TAR, **keys}


def slow_build(site, ops, *flags, farm=(FARM,)):
    """A build that has published Add, and that ends once the returned function has let Relu be compiled."""
    site.redis()
    worker = site.worker("a", "--simulate", "--soc", SOC)
    site.farm("submit", *ops.flags, "--ops", "Add", "--output", site.folder / "elsewhere")
    site.farm("drain", "a")
    build = site.spawn([*farm, "submit", *ops.flags, "--wait", *flags])
    wait_for(lambda: "published Add" in build.stderr or not worker.is_running)
    return build, lambda: site.farm("resume", "a")


def test_a_users_file_in_an_operators_folder_is_refused_and_stays_when_the_operator_goes(site, ops):
    site.farm("submit", *ops.flags)
    kernel = next(ops.root.glob(f"{SOC}/relu/*.json"))
    mine = [
        kernel.with_name("notes.txt"),
        kernel.with_name("good.json"),
        ops.root / "build_logs/relu.mine.log",
    ]
    for file in mine:
        shutil.copy(kernel, file)
    refusal = site.farm("submit", *ops.flags, code=2).stderr
    assert f"{mine[1]}, {mine[0]}, which farm did not write" in refusal
    ini = ops.tree / f"build/tbe/config/aic-{SOC}-ops-info.ini"
    ini.write_text(ini.read_text().partition("[Relu]")[0])
    assert "no longer in the tree: Relu" in site.farm("submit", *ops.flags, "--allow-stale").stdout
    assert sorted(ops.root.glob("*/relu/*")) + list(ops.root.glob("*/relu.*")) == [mine[1], mine[0], mine[2]]
    assert "relu" not in (ops.root / f"config/{SOC}/binary_info_config.json").read_text()


def test_a_mark_is_known_by_its_text(site, ops):
    part = ["submit", *ops.flags, "--output", ops.root, "--ops", "Add", "--dtype", "float16"]
    site.farm(*part)
    shutil.rmtree(ops.root / ".farm")
    site.farm("submit", *ops.flags)
    mark = ops.root / "PARTIAL.txt"
    assert not mark.exists()
    mark.write_text("mine")
    assert f"{mark}, which farm did not write" in site.farm(*part, code=2).stderr


def test_what_upstreams_scripts_have_built_is_replaced(site, ops):
    site.farm("submit", *ops.flags)
    built = contents(ops.root / SOC)
    shutil.rmtree(ops.root / ".farm")
    (ops.root / SOC / "add/Add_old.json").write_text(json.dumps({"binFileName": "Add_old"}))
    for path in (ops.root / SOC / "add/Add_old.o", next(ops.root.glob("*/relu/*.o"))):
        path.write_text("upstream's")
    site.farm("submit", *ops.flags)
    assert contents(ops.root / SOC) == built


@pytest.mark.parametrize("path", ["make/sub/mine", "make/made", "job_logs/make.log"])
def test_a_file_that_a_user_has_added_to_a_jobs_or_changed_is_refused(site, path):
    file = write_jobs(site.folder / "j/jobs.toml", shell("make", "date +%N | tee made", outputs=["made"]))
    site.farm("run", file)
    (mine := output_of(file) / path).parent.mkdir(exist_ok=True)
    mine.write_text("mine")
    assert f"{mine}, which farm did not write" in site.farm("run", file, code=2).stderr
    assert mine.read_text() == "mine"


@pytest.mark.parametrize("output", [[], ["--output", "ops/build/simulated/mine"]])
def test_a_prepare_command_waits_for_a_build_that_publishes_in_its_tree(site, ops, output):
    first, go_on = slow_build(site, ops, *output)
    (ops.tree / ".farm-demo").unlink()
    command = json.dumps(["sh", "-c", "rm -r build/simulated; touch prepared"])
    (ops.tree / "farm.toml").write_text(f"prepare = {command}")
    second = site.start("submit", *ops.flags, "--ops", "Add", "--prepare")
    wait_for(lambda: "Waiting for" in second.stderr or not second.is_running)
    assert not (ops.tree / "prepared").exists()
    go_on()
    first.wait()
    second.wait()
    assert (ops.tree / "prepared").exists()


def test_a_build_whose_root_is_deleted_fails(site, ops):
    build, go_on = slow_build(site, ops)
    shutil.rmtree(ops.root)
    go_on()
    assert f"config/{SOC}/add.json is missing" in build.wait(3).stderr
    assert (ops.root / "SIMULATED.txt").exists()


def test_where_locks_do_nothing_the_last_check_fails_the_build(site, ops):
    farm = [sys.executable, "-c", WITHOUT_LOCKS]
    build, go_on = slow_build(site, ops, farm=farm)
    other_host = {"FARM_REDIS_URL": "", "FARM_HOME": site.folder / "other"}
    site.spawn([*farm, "submit", *ops.flags, "--ops", "Add", "--debug"], **other_host).wait()
    go_on()
    assert f"A build that started later has written {SOC}/add" in build.wait(3).stderr


def test_a_users_file_among_a_failures_outputs_stays_and_hides_no_failure(site):
    file = write_jobs(site.folder / "j/jobs.toml", shell("t", "date +%N | tee out; false", outputs=["out"]))
    site.farm("run", file, code=1)
    (mine := output_of(file) / "job_logs/t.failed/out.diff").write_text("mine")
    (failure,) = site.farm("run", file, "--json", code=1).json["failures"]
    assert failure["diagnostics"].strip() in (output_of(file) / "job_logs/t.log").read_text()
    assert list(mine.parent.iterdir()) == [mine]


def test_a_job_whose_outputs_are_changed_before_the_run_ends_fails_it(site):
    file = site.folder / "j/jobs.toml"
    made = output_of(file) / "make/made"
    spoil = f"until test -e {made}; do sleep 0.05; done; echo >> {made}"
    write_jobs(file, shell("make", "date > made", outputs=["made"]), shell("spoil", spoil, after=["make"]))
    assert "make/made differs" in site.farm("run", file, code=3).stderr


def test_one_root_that_is_reached_by_two_paths_is_locked_once(site, ops):
    (site.folder / "out" / SOC).mkdir(parents=True)
    (site.folder / "out/ascend950").symlink_to(SOC)
    site.farm("submit", "--simulate", "--tree", ops.tree, "--output", "out/{soc}")
    assert len(list(site.folder.glob(f"out/{SOC}/config/*/binary_info_config.json"))) == 2


def test_a_link_neither_escapes_a_lock_nor_hangs_a_nights_own_farm(site, ops):
    (site.folder / "disk").mkdir()
    (ops.tree / "build/simulated").symlink_to(site.folder / "disk")
    write_nightly(site.folder, tree(package=f"{FARM} submit --simulate --soc {SOC}; {TAR}"))
    night(site)
    (site.folder / "out").mkdir()
    (site.folder / "out/config").symlink_to(ops.root / "config")
    assert "is a link" in site.farm("submit", *ops.flags, "--output", "out", code=2).stderr


def test_a_root_that_mixes_toolkits_is_named_by_the_build_and_by_check(site, cv):
    old = site.farm("submit", "--tree", cv.tree, "--ops", "Iou3D,DIoUGrad", "--json").json["toolkit"]
    version = next(cv.folder.rglob("version.info"))
    version.write_text(version.read_text().replace("9.1.0", "9.1.1"))
    one = ["--tree", cv.tree, "--ops", "Iou3D"]
    assert f"{old} built DIoUGrad;" in site.farm("submit", *one).stderr
    assert f"{old} built DIoUGrad;" in site.farm("check", *one, "--built", code=1).stdout
    # Another tree's operator is not removed, as an excluded one of the night's own tree would be.
    other = shutil.copytree(cv.tree, site.folder / "other", symlinks=True, ignore=lambda *_: ["binary"])
    version.write_text(version.read_text().replace("9.1.1", "9.1.0"))
    site.farm("submit", "--tree", other, "--ops", "DIoUGrad", "--output", cv.root)
    version.write_text(version.read_text().replace("9.1.0", "9.1.1"))
    file = write_nightly(site.folder, {"path": cv.tree, "socs": [cv.soc], "ops": ["Iou3D"]})
    assert f"{old} built DIoUGrad;" in site.farm("nightly", file, code=1).stdout


def test_the_summary_ends_with_what_the_index_misfiles_only_in_the_build_of_that_operator(site, ops):
    for binary in ops.tree.glob(f"**/{SOC}/**/relu_binary.json"):
        binary.write_text(binary.read_text().replace('"Relu_', '"relu_'))
    build = site.farm("submit", *ops.flags)
    assert build.stdout.splitlines()[-1].startswith(
        f"NOT IN THE INDEX: the runtime will not find Relu ({SOC})."
    )
    assert "Relu is misfiled" in build.stderr
    assert "Relu" not in site.farm("submit", *ops.flags, "--ops", "Add").output


@pytest.mark.parametrize("key", ["package", "prepare"])
def test_a_folder_that_is_linked_into_a_run_makes_the_night_red(site, ops, key):
    link = 'ln -s "$PWD/build/simulated" "$FARM_NIGHTLY_RUN/kernels"'
    write_nightly(site.folder, {"path": "ops", "socs": [SOC], key: link})
    assert "kernels is a link to" in night(site, code=1)[0]["failures"][0]["message"]
    assert not latest(site).exists()


def test_a_package_command_may_add_to_a_jobs_folder_link_within_the_run_and_fail_once(site, ops):
    (site.folder / "disk").mkdir()
    (site.folder / "archive").symlink_to("disk")
    write_jobs(site.folder / "jobs.toml", shell("make", "true"))
    package = f"""
        echo {{}} > {ops.root}/config/{SOC}/its_own.json
        cd "$FARM_NIGHTLY_RUN"; mkdir v1; touch v1/file jobs/jobs/make/cache; ln -s "$(pwd -P)/v1" current
        test -e {site.folder}/mended
    """
    write_nightly(site.folder, tree(package=package), jobs="jobs.toml")
    night(site, code=1)
    (site.folder / "mended").touch()
    night(site)


def test_a_library_that_prepare_leaves_stale_makes_the_night_red(site, ops):
    write_nightly(site.folder, tree(prepare="echo // >> math/add/op_host/add_tiling.cpp"))
    (failure,) = night(site, code=1)[0]["failures"]
    assert "libophost" in failure["message"] and not latest(site).exists()


def test_a_test_that_prepare_pulls_is_run(site, ops):
    (ops.tree / "tests").mkdir()
    write_jobs(site.folder / "jobs.toml", shell("test-{stem}", 'sh "$1"', "{file}", each="ops/tests/*.sh"))
    for name, script, failures in (("first", "true", []), ("new", "false", ["test-new"])):
        write_nightly(site.folder, tree(prepare=f"echo {script} > tests/{name}.sh"), jobs="jobs.toml")
        assert [one["name"] for one in night(site, code=len(failures))[0]["failures"]] == failures


@pytest.mark.parametrize(("number", "alerts"), [(signal.SIGTERM, True), (signal.SIGINT, False)])
def test_a_time_limit_sends_the_alert_even_from_the_wait_for_the_archive(site, ops, number, alerts):
    write_nightly(site.folder, tree(prepare="touch started; sleep 600"), on_failure=ALERT)
    first = start(site)
    wait_for((ops.tree / "started").exists)
    second = start(site)
    wait_for(lambda: "Waiting for the nightly" in second.stderr)
    for process in (second, first):
        process.signal(number)
        process.wait(130)
        assert (site.folder / "alert.txt").exists() == alerts
        (site.folder / "alert.txt").unlink(missing_ok=True)
