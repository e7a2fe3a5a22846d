"""Ways in which a job could pass, or be cached, with a wrong result."""

import gzip
import shutil

import pytest

from tests.faults.cluster import covering
from tests.harness import FARM, wait_for
from tests.job_files import contents, counts, output_of, shell, write_jobs


@pytest.fixture
def file(site):
    return site.folder / "jobs/jobs.toml"


def test_all_that_was_made_from_a_step_that_is_redone_is_redone(site, file):
    server, go = site.redis(), site.folder / "go"
    # A copy of the inputs would hide the loss.
    site.worker("a", "--slots", 2, FARM_INPUT_CACHE_LIMIT=1)
    write_jobs(
        file,
        shell("build", "head -c 9 /dev/urandom > built", outputs=["built"]),
        shell("sign", "cp built signed", after=["build"], outputs=["signed"]),
        shell("slow", f"until test -e {go}; do sleep 0.05; done"),
        shell("package", "cp built packed", after=["build", "slow"], outputs=["packed"]),
    )
    run = site.start("run", file, "--json")
    wait_for((output_of(file) / "sign/signed").exists)
    server.stop()
    server.start()
    go.touch()
    run.wait()
    assert (
        len({data for name, data in contents(output_of(file), "*").items() if name[-2:] in ("lt", "ed")}) == 1
    )
    assert len(run.json["targets"]) == 4


def test_a_folder_that_a_user_has_made_in_place_of_a_jobs_is_refused_but_a_copy_is_not(site, file):
    write_jobs(file, shell("make", "date +%N > made", outputs=["made"]))
    site.farm("run", file)
    copy = shutil.copytree(file.parent, site.folder / "copy", copy_function=shutil.copy) / file.name
    site.farm("run", copy)
    shutil.rmtree(place := output_of(file) / "make")
    place.mkdir()
    (place / "made").write_text("my own")
    assert "which farm did not write" in site.farm("run", file, code=2).stderr
    assert (place / "made").read_text() == "my own"


def test_what_a_job_leaves_running_gets_a_moment_and_is_not_cached_if_it_is_killed(site, file):
    keys = {"outputs": ["out.gz"], "cache": True}
    write_jobs(
        file,
        {"name": "slow", "command": ["bash", "-c", "echo all > >(sleep 0.5; gzip > out.gz)"], **keys},
        shell("endless", "touch out.gz; sleep 600 &", **keys),
    )
    assert "KILLED: endless left sleep running" in site.farm("run", file).stdout
    assert gzip.decompress((output_of(file) / "slow/out.gz").read_bytes()) == b"all\n"
    assert counts(site.farm("run", file, "--json")) == {"cached": 1, "built": 1}


def test_a_job_that_ignores_a_full_scratch_disk_has_met_a_fault_of_the_host(namespaces, site, file):
    write_jobs(file, shell("make", "head -c 20000000 /dev/zero > made || true", outputs=["made"], cache=True))
    small = ["unshare", "--mount", *covering([site.folder / "small"], "size=8m"), FARM, "run", file]
    run = site.spawn(small, FARM_SCRATCH=site.folder / "small", FARM_MIN_FREE_DISK="1MiB")
    assert "the scratch disk is full" in run.wait(3).stdout
    site.farm("run", file)
    assert (output_of(file) / "make/made").stat().st_size == 20_000_000


def test_a_failure_under_no_cache_removes_the_old_pass(site, file):
    write_jobs(file, shell("check", f"! test -e {site.folder}/broken", cache=True))
    site.farm("run", file)
    (site.folder / "broken").touch()
    site.farm("run", file, "--no-cache", code=1)
    site.farm("run", file, code=1)


def test_outputs_are_found_in_folders_that_link_to_each_other(site, file):
    script = "for a in $(seq 12); do mkdir $a; touch $a/r.xml; ln -s $(seq -f ../%g 12) $a; done"
    site.start("run", write_jobs(file, shell("link", script, outputs=["**/*.xml"]))).wait(patience=60)
    assert len(contents(output_of(file), "*.xml")) == 12 * 12


def test_an_output_folder_hides_only_what_farm_wrote_there(site, file):
    write_jobs(file, shell("make", "touch made.sh", outputs=["made.sh"]))
    (file.parent / "tests").mkdir()
    for path, text in (("good.sh", "true"), ("tests/bad.sh", "false")):
        (file.parent / path).write_text(text)
    site.farm("run", file, "--output", file.parent / "tests")
    suite = write_jobs(
        file.with_name("suite.toml"), shell("test-{stem}", 'sh "$1"', "{file}", each="**/*.sh")
    )
    for flags in ([], ["--output", file.parent / "tests"]):
        assert counts(site.farm("run", suite, "-k", "--json", *flags, code=1)) == {"built": 1, "failed": 1}


@pytest.mark.parametrize("loss", ["a failure's outputs", "a host"])
def test_a_loss_neither_erases_a_failure_nor_leaves_a_stale_success(site, file, loss):
    server, go = site.redis(), site.folder / "go"
    site.worker("a", "--slots", 2, FARM_INPUT_CACHE_LIMIT=1)
    signer = site.worker("b", "--label", "signs")
    script = f"cp built signed; test -e {go} || " + ("false" if "failure" in loss else "true")
    write_jobs(
        file,
        shell("build", "head -c 9 /dev/urandom > built", outputs=["built"]),
        shell("sign", script, after=["build"], outputs=["signed"], requires=["signs"], optional=True),
        shell("bundle", "true", after=["sign"]),
        shell("slow", f"until test -e {go}; do sleep 0.05; done"),
        shell("last", "true", after=["sign" if "failure" in loss else "build", "slow"], when="always"),
    )
    run = site.start("run", file, "--json", "-k", FARM_WORKER_GRACE=1)
    wait_for((output_of(file) / ("job_logs/sign.failed" if "failure" in loss else "bundle")).exists)
    if "host" in loss:
        signer.kill()
    server.client.delete(*server.client.keys("farm:store:*:blobs:*"))
    go.touch()
    if "failure" in loss:
        assert [one["name"] for one in run.wait(1).json["failures"]] == ["sign"]
    else:
        assert [one["name"] for one in run.wait().json["skipped"]] == ["sign", "bundle"]
