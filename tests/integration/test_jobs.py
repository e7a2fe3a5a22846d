"""`farm run` on the embedded farm: verdicts, the sandbox, the cache and the output folder."""

import os
import sys
from xml.etree import ElementTree

import pytest

from tests.job_files import contents, counts, output_of, path_with, program, shell, write_jobs


@pytest.fixture
def file(site):
    (site.folder / "my project").mkdir()
    return site.folder / "my project/jobs.toml"


def messages(run):
    return {step["name"]: step["message"] for step in run.json["failures"] + run.json["skipped"]}


def test_failing_timed_out_and_skipped_jobs_show_as_such_in_every_report(site, file):
    write_jobs(
        file,
        shell("passes", "true"),
        shell("fails", "echo '<b>wrong sum</b>'; exit 7"),
        shell("hangs", "sleep 600 & setsid sleep 600", timeout=0.2),
        shell("absent", "true", requires=["gpu"], optional=True),
        shell("follows", "true", after=["fails"]),
    )
    run = site.farm("run", file, "-k", "--json", "--junit", "j.xml", "--report", "r.html", code=1)

    assert counts(run) == {"built": 1, "failed": 1, "timed_out": 1, "skipped": 1, "not_run": 1}
    for line in ("FAILED: fails", "the command exited 7", "TIMED OUT: hangs", "SKIPPED: absent"):
        assert line in run.stderr
    cases = {case.get("name"): case for case in ElementTree.parse(site.folder / "j.xml").iter("testcase")}
    assert "exited 7" in cases["fails"].find("failure").get("message")
    assert "timed out" in cases["hangs"].find("failure").get("message")
    assert "label gpu" in cases["absent"].find("skipped").get("message")
    assert cases["passes"].find("failure") is cases["passes"].find("skipped") is None
    page = (site.folder / "r.html").read_text()
    assert all(text in page for text in ("&lt;b&gt;wrong sum", "timed out", "no worker has label gpu"))
    log = (output_of(file) / "job_logs/fails.log").read_text()
    assert log == "<b>wrong sum</b>\nfarm: the command exited 7\n"
    assert not site.leftovers()


def test_a_job_that_cannot_run_or_deliver_fails_alone_and_says_why(site, file):
    write_jobs(
        file,
        shell("barren", "touch a.bin", cwd="sub", outputs=["*.bin"]),
        shell("leaves", 'ln -s "$1" out', file, outputs=["out"]),
        shell("vanishes", "rm -r {sandbox}", outputs=["out"]),
        {"name": "typo", "command": ["no-such-program"]},
        shell("unprinted", "true", cache=True, fingerprint=["false"]),
        shell("make-{n}", "echo {n} > lib", matrix={"n": [1, 2]}, outputs=["lib"]),
        shell("both", "true", after=["make-*"]),
        shell("misplaced", "true", after=["make-1"], cwd="lib/sub"),
        shell("unplaced", "true", requires=["gpu"]),
        shell("nowhere", "true", requires=["gpu"], on="every-host"),
    )
    run = site.farm("run", file, "-k", "--json", code=1)
    expected = {
        "barren": "'sub/*.bin' would match",
        "leaves": "a link that leaves the sandbox",
        "vanishes": "cannot read the output",
        "typo": "cannot run 'no-such-program'",
        "unprinted": "fingerprint: the command exited 1",
        "both": "make-1 and make-2, which each made a different 'lib'",
        "misplaced": "'lib' would be both a file and a folder",
        "unplaced": "no worker has label gpu",
        "nowhere@local": "no worker has label gpu",
    }
    assert messages(run).keys() == expected.keys()
    assert all(expected[name] in message for name, message in messages(run).items()), messages(run)


def test_a_job_sees_its_inputs_its_values_and_nothing_else(site, file):
    program(file.parent / "bin", "show", """printf '%s\\n' "$@" "$SECRET" "$OMP_NUM_THREADS" "$(nproc)" """)
    program(file.parent / ".git", "config", "")
    value = "a b; $(x) '{n}' *"
    script = """show "$1" > seen; find . -type f | sort | awk '{{print}}' >> seen; : > bin/show"""
    keys = {"matrix": {"n": [value]}, "env": {"PATH": "{sandbox}/bin"}, "cores": 1}
    write_jobs(file, shell("look", script, "{n}", inputs=["**"], outputs=["seen"], cache=True, **keys))

    site.farm("run", file, SECRET="leak")
    seen = (output_of(file) / "look/seen").read_text().splitlines()
    assert seen == [value, "", "1", "1", "./bin/show", "./jobs.toml", "./seen"]
    assert (file.parent / "bin/show").stat().st_size
    # The first output folder has not become an input, and a cached job needs no Redis.
    assert counts(site.farm("run", file, "--json", "--output", "elsewhere", PATH="/nowhere")) == {"cached": 1}


def test_whatever_decides_a_result_reruns_the_job(site, file):
    version, data = site.folder / "version", file.with_name("data")
    site.env |= {"FARM_LABELS": "big", "FARM_DEVICES": f"key{os.getpid()}"}

    def run(changes, *flags):
        jobs = [shell(name, "true", cache=True, **keys) for name, keys in changes.items()]
        write_jobs(file, *jobs, shell("uncached", "true"))
        return counts(site.farm("run", file, "--json", *flags))

    same = {"input": {"inputs": ["data"]}, "stderr": {"fingerprint": ["sh", "-c", f"cat {version} >&2"]}}
    changed = {"cores": 1, "devices": 1, "requires": ["big"], "env": {"A": 1}, "cwd": "x"}
    beside_the_key = {"timeout": 50, "memory": "64MiB", "optional": True}
    after = {key: {key: value} for key, value in (changed | beside_the_key).items()}
    for path in (version, data):
        path.write_text("1")
    run(same | {key: {} for key in after})
    for path in (version, data):
        path.write_text("2")
    assert run(same | after) == {"built": 8, "cached": 3}
    assert run(same | after, "--no-cache", "--only", "time*") == {"built": 1}


def test_outputs_replace_the_old_ones_only_when_the_job_succeeds(site, file):
    def run(script, code=0):
        later = shell("later", "cp -r out copy", after=["make"], outputs=["copy"])
        check = shell("check", "true", after=["make"])
        write_jobs(file, shell("make", f"mkdir out; cd out; {script}", outputs=["out"]), later, check)
        return site.farm("run", file, code=code)

    made = output_of(file) / "make"
    run("echo 1 > old; echo 1 > tool")
    run("echo 1 > tool; chmod +x tool; ln -s tool .link")
    failed = run("echo 2 > tool; false", code=1)
    assert contents(made) == {"out/tool": b"1\n", "out/.link": b"1\n"}
    assert os.access(made / "out/tool", os.X_OK)
    assert "the previous files were kept: make, later." in failed.stdout


def test_a_folder_that_farm_did_not_write_is_never_replaced(site, file):
    write_jobs(file, shell("src", "true"))
    program(site.folder / "out/src", "mine", "")
    assert "which farm did not write" in site.farm("run", file, "--output", "out", code=2).stderr
    assert list(contents(site.folder / "out")) == ["src/mine"]
    assert "holds the job file" in site.farm("run", file, "--output", file.parent, code=2).stderr


def test_a_job_that_requires_cann_is_keyed_by_the_toolkit(site, file):
    write_jobs(file, shell("compile", "asc_opc", requires=["cann"], optional=True, cache=True))
    without = site.farm("run", file, "--json")
    assert counts(without) == {"skipped": 1} and "set_env.sh" in without.stderr
    site.env["PATH"] = path_with(site, "asc_opc", "true")
    first = site.farm("run", file, "--json")
    program(site.folder / "bin-0", "asc_opc", ": upgraded")
    second = site.farm("run", file, "--json")
    assert counts(first) == counts(second) == {"built": 1}
    assert first.json["toolkit"] != second.json["toolkit"]


def test_a_submitter_without_a_toolkit_uses_that_of_a_remote_worker(site, file):
    site.redis()
    site.worker("plain")
    site.worker("equipped", PATH=path_with(site, "asc_opc", "echo compiled"))
    keys = {"requires": ["cann"], "outputs": ["out"], "cache": True}
    write_jobs(
        file, shell("once", "asc_opc > out", **keys), shell("all", "asc_opc > out", on="every-host", **keys)
    )

    first = site.farm("run", file, "--json")
    assert counts(first) == {"built": 2} and first.json["toolkit"]
    assert contents(output_of(file), "out") == {"once/out": b"compiled\n", "all/equipped/out": b"compiled\n"}
    assert counts(site.farm("run", file, "--json", "--only", "once")) == {"cached": 1}


def test_jobs_that_proved_too_large_to_share_a_worker_take_turns(site, file):
    site.env |= {"FARM_MEMORY": "300MiB", "FARM_DEFAULT_MEMORY": "1MiB"}
    grow = """cd "$1"; "$2" -Sc 'b"x" * (150 << 20)'"""
    meet = f"{grow}; touch met-{{n}}; until [ -e met-1 -a -e met-2 ]; do sleep 0.05; done"
    alone = f'mkdir "$1/busy"; {grow}; sleep 0.3; rmdir busy'
    for script in (meet, alone):
        write_jobs(file, shell("big-{n}", script, site.folder, sys.executable, matrix={"n": [1, 2]}))
        assert counts(site.farm("run", file, "--json", "-j", "2", "--timeout", "120")) == {"built": 2}


def test_a_dry_run_lists_the_jobs_and_touches_nothing(site, file):
    write_jobs(file, shell("check", "ls {sandbox}", after=["build"]), shell("build", "make"), shell("x", "x"))
    site.env["PATH"] = "/nowhere"
    jobs = site.farm("run", file, "--dry-run", "--json", "--only", "check").json["jobs"]
    assert [(job["name"], job["command"][2]) for job in jobs] == [
        ("build", "make"),
        ("check", "ls {sandbox}"),
    ]
    assert "0 inputs; after build" in site.farm("run", file, "--dry-run").stdout
    assert os.listdir(file.parent) == ["jobs.toml"]


def test_a_failed_jobs_outputs_are_kept_apart_and_reach_a_job_that_always_runs(site, file):
    script = f'echo "$1" > report; cat {site.folder}/state >> report; ! grep -q "$1" {site.folder}/state'
    write_jobs(
        file,
        shell("test-{n}", script, "{n}", matrix={"n": ["a"]}, outputs=["report"]),
        shell("npu-{n}", "true", matrix={"n": ["x"]}, requires=["npu-{n}"], optional=True),
        shell(
            "sum",
            "cat all/*/report > sum",
            after=["test-*", "npu-*"],
            when="always",
            collect="all",
            outputs=["sum"],
        ),
    )
    (site.folder / "state").write_text("")
    assert counts(site.farm("run", file, "--json")) == {"built": 2, "skipped": 1}
    (site.folder / "state").write_text("a fails")
    kept = output_of(file) / "job_logs/test-a.failed"
    assert f"What it made: {kept}" in site.farm("run", file, code=1).stdout
    assert (output_of(file) / "test-a/report").read_text() == "a\n"
    assert (kept / "report").read_text() == (output_of(file) / "sum/sum").read_text() == "a\na fails"
    (site.folder / "state").write_text("")
    assert counts(site.farm("run", file, "--json", FARM_LABELS="npu-x")) == {"built": 3} and not kept.exists()


def test_exclude_applies_to_inputs_and_to_each(site, file):
    write_jobs(
        file, shell("{stem}", "true", each="src/**/*.py", inputs=["src"], exclude=["**/big", "src/b.py"])
    )
    for path in ("a.py", "b.py", "data/big/c.py", "data/small"):
        (file.parent / "src" / path).parent.mkdir(parents=True, exist_ok=True)
        (file.parent / "src" / path).touch()
    (job,) = site.farm("run", file, "--dry-run", "--json").json["jobs"]
    assert job["inputs"] == ["src/a.py", "src/data/small"]
