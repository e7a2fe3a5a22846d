"""`latest` names exactly what its night built, and farm deletes nothing that it did not write."""

import contextlib
import hashlib
import random
import shutil
import signal
import time
from pathlib import Path

import pytest

from tests.faults.cluster import covering
from tests.harness import FARM, wait_for
from tests.job_files import shell, write_jobs
from tests.marks import slow_cases
from tests.nights import (
    SOC,
    TAR,
    changes,
    digests_in,
    latest,
    manifest_of,
    night,
    small_tree,
    start,
    write_nightly,
)

HELD_TAR = f"touch packing; until test -e go; do sleep 0.05; done; {TAR}"


def tree(**keys):
    return {"path": "ops", "socs": [SOC], "package": TAR, **keys}


def assert_ships_what_it_built(run):
    manifest = manifest_of(run)
    assert digests_in(run / "kernels.tar") == manifest["cells"][0]["files"] != {}


def waits_or_ends(process):
    wait_for(lambda: "Waiting for" in process.stderr or not process.is_running)
    return process


@pytest.fixture
def ops(site):
    return small_tree(site.folder / "ops")


def test_another_nightlys_prepare_waits_until_the_package_is_made(site, ops):
    write_nightly(site.folder, tree(package=HELD_TAR))
    write_nightly(
        site.folder, tree(prepare="rm -rf build/simulated; false"), file="trial.toml", archive="trials"
    )
    real = start(site)
    wait_for((ops.tree / "packing").exists)
    trial = waits_or_ends(start(site, file="trial.toml"))
    (ops.tree / "go").touch()
    assert_ships_what_it_built(Path(real.wait().json["run"]))
    trial.wait(1)


def test_a_developers_submit_waits_until_the_package_is_made(site, ops):
    write_nightly(site.folder, tree(package=HELD_TAR))
    real = start(site)
    wait_for((ops.tree / "packing").exists)
    ops.edit("add/add.cpp", "// an experiment")
    submit = waits_or_ends(site.start("submit", *ops.flags))
    (ops.tree / "go").touch()
    assert_ships_what_it_built(Path(real.wait().json["run"]))
    submit.wait()


@pytest.mark.parametrize("when", ["before it was packaged", "while it was packaged"])
def test_kernels_that_something_else_changes_make_the_night_red(site, ops, when):
    spoil = f"rm {ops.root}/{SOC}/add/*.o"
    write_jobs(
        site.folder / "jobs.toml",
        shell("other", spoil if "before" in when else "true", after=[f"kernels ops:{SOC}"]),
    )
    write_nightly(site.folder, tree(package=f"{spoil if 'while' in when else ':'}; {TAR}"), jobs="jobs.toml")
    (failure,) = night(site, code=1)[0]["failures"]
    assert f"was changed {when}" in failure["message"] and not latest(site).exists()


def test_a_package_command_may_run_farm_in_its_tree(site, ops):
    write_nightly(site.folder, tree(package=f"{FARM} submit --simulate --soc {SOC} --prepare; {TAR}"))
    assert_ships_what_it_built(night(site)[1])


def test_an_operator_that_farm_did_not_publish_and_that_has_left_the_plan_is_not_shipped_or_deleted(
    site, ops
):
    site.farm("submit", *ops.flags)
    shutil.rmtree(ops.root / ".farm")
    for ini in ops.tree.glob("build/tbe/config/aic-*.ini"):
        ini.write_text(ini.read_text().partition("[Relu]")[0])
    write_nightly(site.folder, tree())
    summary, run = night(site, "--allow-stale", code=1)
    assert "relu belongs to no operator of this tree" in summary["failures"][0]["message"]
    assert not (run / "kernels.tar").exists() and any((ops.root / SOC / "relu").iterdir())
    shutil.rmtree(ops.root)
    assert changes(night(site, "--allow-stale")[0]) == {"fixed": {(f"ops:{SOC}", f"kernels ops:{SOC}")}}


def test_debug_kernels_are_named_until_they_are_replaced(site, ops):
    def checked():
        return site.farm("check", "--tree", ops.tree, "--soc", SOC, "--output", ops.root, code=None).stdout

    site.farm("submit", *ops.flags, "--ops", "Add", "--debug")
    assert (
        "The kernels of Add were built with --op_debug_config"
        in site.farm("submit", *ops.flags, "--ops", "Relu").stderr
    )
    assert "The kernels of Add were built with" in checked()
    assert "built with" not in site.farm("submit", *ops.flags).stderr + checked()


def test_two_nightlies_that_list_their_trees_in_opposite_order_both_end(site, ops):
    small_tree(site.folder / "other")
    processes = []
    for number, names in enumerate([("ops", "other"), ("other", "ops")]):
        # Each takes its first tree before either takes its second.
        meet = f"touch ../at-{number}; for i in $(seq 40); do test -e ../at-{1 - number} || sleep 0.05; done"
        trees = [{"path": name, "socs": [SOC], "prepare": meet} for name in names]
        write_nightly(site.folder, *trees, file=f"{number}.toml", archive=f"archive-{number}")
        processes.append(start(site, file=f"{number}.toml"))
    for process in processes:
        process.wait(patience=120)


@pytest.fixture
def quick(site):
    """Writes a nightly file of one job, which fails if the file `red` is there, and hangs if `hang` is."""
    script = f"cd {site.folder}; if test -e hang; then touch hanging; sleep 600; fi; ! test -e red"
    write_jobs(site.folder / "jobs.toml", shell("job", script))
    site.redis()
    site.worker("a")
    return lambda **keys: write_nightly(site.folder, jobs="jobs.toml", **keys)


def test_two_files_that_name_one_archive_prune_and_compare_only_their_own(site, quick):
    quick(keep=30)
    quick(keep=1, file="other.toml")
    runs = [night(site)[1] for _ in range(3)]
    summary, _ = night(site, file="other.toml")
    assert summary["changes"]["since"] is None and "has runs in this archive too" in summary["warnings"][0]
    assert all(run.exists() for run in runs) and night(site)[0]["changes"]["since"] == runs[-1].name


def test_interrupted_nights_push_out_no_green_one(site, quick):
    quick(keep=2)
    greens = [night(site)[1] for _ in range(2)]
    (site.folder / "hang").touch()
    for _ in range(2):
        process = start(site)
        wait_for((site.folder / "hanging").exists)
        process.signal(signal.SIGTERM)
        process.wait(130)
        (site.folder / "hanging").unlink()
    (site.folder / "hang").rename(site.folder / "red")
    night(site, code=1)
    assert all(run.exists() for run in greens)


def test_the_name_of_a_renamed_run_is_not_used_again(site, quick):
    quick()
    _, green = night(site)
    kept = green.rename(green.with_name("release-1.0"))
    (site.folder / "red").touch()
    summary, red = night(site, code=1)
    assert red != green and latest(site) == kept and summary["last_green"] == kept.name


def test_a_full_archive_is_pruned_or_named_and_the_alert_goes_out(namespaces, site, quick):
    disk = site.folder / "small"
    holder = site.spawn(
        ["unshare", "--mount", *covering([disk], "size=2m"), "sh", "-c", "echo up; exec sleep 1h"]
    )
    wait_for(lambda: holder.stdout)
    inside = Path(f"/proc/{holder.pid}/root{disk}")

    def run(keep):
        file = quick(
            archive=disk / "archive",
            keep=keep,
            on_failure="echo sending; cat > $(mktemp); cp $FARM_NIGHTLY_SUMMARY alert",
        )
        return site.spawn(["nsenter", "--mount", "--target", holder.pid, FARM, "nightly", file], TMPDIR=disk)

    def fill():
        with open(inside / "filler", "ab", buffering=0) as file, contextlib.suppress(OSError):
            while True:
                file.write(bytes(4096))

    (site.folder / "red").touch()
    run(9).wait(1)
    (next(inside.glob("archive/2*")) / "package").write_bytes(bytes(1 << 20))
    run(9).wait(1)
    fill()
    assert f"The disk at {disk} has 0 B free" in run(9).wait(3).stderr
    assert "No space left" in (site.folder / "alert").read_text()
    (site.folder / "red").unlink()
    run(2).wait()


@pytest.mark.parametrize("seed", [1, *slow_cases(2)])
def test_whatever_runs_or_is_killed_latest_equals_its_manifest(site, ops, seed):
    chance, running = random.Random(seed), []
    write_nightly(site.folder, tree(prepare="rm -rf build/simulated"), keep=1)
    write_nightly(site.folder, tree(prepare="rm -rf build/simulated"), file="trial.toml", archive="trials")
    site.redis()
    site.worker("a", "--simulate", "--soc", SOC, "--slots", 2)
    starts = [
        lambda: start(site),
        lambda: start(site, file="trial.toml"),
        lambda: site.start("submit", *ops.flags, "--debug"),
    ]

    def check():
        if (run := latest(site)).exists():
            assert_ships_what_it_built(run)
            package = (run / "kernels.tar").read_bytes()
            assert manifest_of(run)["package_files"] == {
                "ops": {"kernels.tar": hashlib.sha256(package).hexdigest()}
            }
            assert b"op_debug_config" not in package

    for number in range(12):
        running.append(chance.choices(starts, [3, 1, 2])[0]())
        # Only where the kill lands depends on this.
        time.sleep(chance.uniform(0, 1.5))
        if chance.random() < 0.4:
            chance.choice(running[-3:]).kill()
        if chance.random() < 0.3:
            ops.edit("add/add.cpp", f"// {number}")
        check()
    for process in running:
        process.wait(None, patience=240)
        check()
    _, last = night(site)
    assert latest(site) == last
    check()


def test_what_a_package_command_adds_beside_the_lists_does_not_fail_later_nights(site, ops):
    site.farm("submit", *ops.flags[:-1], "ascend950")
    write_nightly(site.folder, tree(package=f"{TAR}; echo {{}} > {ops.root}/config/{SOC}/its_own.json"))
    for _ in range(2):
        (warning,) = night(site)[0]["warnings"]
        assert "ascend950/bin holds kernels that this night has not built" in warning


def test_a_package_that_is_changed_after_a_job_has_received_it_makes_the_night_red(site, ops):
    small_tree(site.folder / "other")
    write_jobs(site.folder / "jobs.toml", shell("test", "true", after=["package ops"]))
    write_nightly(
        site.folder,
        tree(),
        tree(path="other", package='echo >> "$FARM_NIGHTLY_RUN/kernels.tar"'),
        jobs="jobs.toml",
    )
    assert "was changed after jobs had received it" in night(site, code=3)[0]["error"]


def test_a_package_that_is_written_late_or_is_a_link_still_equals_its_manifest(site, ops):
    late = 'echo all > >(sleep 0.5; gzip > "$FARM_NIGHTLY_RUN/late.gz"); date > own; '
    late += 'ln -s $PWD/own "$FARM_NIGHTLY_RUN"'
    write_nightly(site.folder, tree(package=["bash", "-c", late]))
    _, run = night(site)
    (ops.tree / "own").write_text("the next night's")
    found = {name: hashlib.sha256((run / name).read_bytes()).hexdigest() for name in ("late.gz", "own")}
    assert manifest_of(run)["package_files"] == {"ops": found} and (run / "late.gz").stat().st_size
    write_nightly(site.folder, tree(package='touch "$FARM_NIGHTLY_RUN/manifest.json"'))
    assert "where farm writes its own" in night(site, code=1)[0]["failures"][0]["message"]
