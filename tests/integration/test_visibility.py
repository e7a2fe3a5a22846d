import importlib
import json
import shlex
from pathlib import Path
from xml.etree import ElementTree

from farm.cli.main import COMMANDS
from tests.harness import FARM, wait_for

REPORTS = ["--junit", "ci/junit.xml", "--trace", "ci/trace.json", "--report", "ci/report.html"]
FOR_EVER = "// simulate: seconds=500"


def junit(site):
    return ElementTree.parse(site.folder / "ci/junit.xml").getroot()


def worker_states(site):
    return {worker["name"]: worker["state"] for worker in site.farm("workers", "--json").json["workers"]}


def test_a_failed_build_leaves_reports_a_status_and_logs(site, demo):
    demo.edit("relu/relu.cpp", "#error broken")
    build = site.farm("submit", *demo.flags, "--ops", "Add,Relu", "-k", "--json", *REPORTS, code=1).json
    assert (junit(site).get("tests"), junit(site).get("failures")) == ("6", "2")
    assert build["failures"][0]["repro"] in "".join(junit(site).itertext())
    events = json.loads((site.folder / "ci/trace.json").read_text())["traceEvents"]
    assert sum(event["ph"] == "X" for event in events) == 6

    (listed,) = site.farm("status", "--json").json["builds"]
    assert (listed["build"], listed["state"], listed["counts"]) == (build["build"], "failed", build["counts"])
    assert "error: broken" in site.farm("status", build["build"][9:-1]).stdout
    logs = site.farm("logs", "last").stdout
    assert "\nbuild/tbe/ascendc/relu/relu.cpp:" in logs and "Add_" not in logs
    assert [log["state"] for log in site.farm("logs", "last", "aDD", "--json").json["logs"]] == ["built"] * 4
    assert "Did you mean Relu" in site.farm("logs", "last", "Rellu", code=2).stderr
    assert "already ended" in site.farm("cancel", "last").stdout


def test_bad_input_replaces_old_reports_and_an_unwritable_one_is_refused_first(site, demo):
    site.farm("submit", *demo.flags, "--ops", "Nothing", *REPORTS, code=2)
    assert "Nothing" in junit(site).find(".//error").text
    assert "Nothing" in (site.folder / "ci/report.html").read_text()
    for path in ("ci", "ci/junit.xml/below"):
        assert (
            f"Cannot write --trace {path}" in site.farm("submit", *demo.flags, "--trace", path, code=2).stderr
        )
    assert not demo.root.exists()


def test_looking_starts_no_redis(site):
    site.env["PATH"] = str(site.folder / "nothing")
    assert "No build" in site.farm("status").stdout
    assert site.farm("workers", "--json").json == {"workers": [], "lost_workers": [], "queues": []}
    assert "No worker 'local'" in site.farm("drain", "local", code=2).stderr
    assert "No build 'last'" in site.farm("cancel", "last", code=2).stderr


def test_two_embedded_builds_are_seen_steered_and_cancelled_apart(site, demo):
    demo.edit("add/add.cpp", FOR_EVER)
    builds = []
    for name in ("local", "local-2"):
        builds.append(site.start("submit", *demo.flags, "--ops", "Add", "-j", 1, "--output", name, *REPORTS))
        wait_for(lambda name=name: worker_states(site).get(name) == "busy")
    assert "finishing 1 step" in site.farm("drain", "local-2").stdout
    assert worker_states(site) == {"local": "busy", "local-2": "drained"}
    assert "takes work again" in site.farm("resume", "local-2").stdout
    assert "local-2" in site.farm("status", "last").stdout

    assert "is cancelled" in site.farm("cancel", "last").stdout
    assert "Cancelled by" in builds[1].wait(130).stderr
    assert (junit(site).get("skipped"), junit(site).get("errors")) == ("4", "1")
    running, cancelled = site.farm("status", "--json").json["builds"]
    assert (running["state"], cancelled["state"]) == ("running", "cancelled")
    site.farm("cancel", running["build"])
    builds[0].wait(130)


def test_a_drained_worker_takes_nothing_until_it_is_resumed(site, demo):
    redis = site.redis()
    site.worker("alpha", "--simulate", "--soc", "ascend910b")
    assert "Did you mean alpha?" in site.farm("drain", "alpah", code=2).stderr
    site.farm("drain", "alpha")
    build = site.start("submit", *demo.flags, "--ops", "Relu", "--wait")
    wait_for(lambda: sum(queue["shards"] for queue in site.farm("workers", "--json").json["queues"]) == 2)
    listing = site.farm("workers").stdout
    assert "drained" in listing and "soc ascend910b" in listing
    site.farm("resume", "alpha")
    build.wait()
    redis.stop()
    assert "unreachable" in site.farm("status", code=3).stderr


def test_the_printed_repro_command_recreates_a_failure_that_an_edit_mends(site, demo):
    demo.edit("relu/relu.cpp", "#error broken")
    printed = site.farm("submit", *demo.flags, "--ops", "Relu", code=1).stdout
    _, *words = shlex.split(printed.partition("Reproduce: ")[2].splitlines()[0])
    assert site.farm(*words).stderr == ""
    repro = site.folder / words[-1]
    assert "error: broken" in site.spawn([repro / "run.sh"]).wait(1).stderr

    source = repro / "sandbox/build/tbe/ascendc/relu/relu.cpp"
    assert source.stat().st_mode & 0o200 and source.stat().st_nlink == 1
    source.write_text(source.read_text().replace("#error broken", ""))
    (repro / "sandbox/out/stale.o").touch()
    site.spawn([repro / "run.sh"]).wait()
    assert [path.stem for path in repro.glob("sandbox/out/*.o")] == [words[2].partition("/")[2]]
    assert "not empty" in site.farm(*words, code=2).stderr
    assert "spaces" in site.farm(*words[:-1], "it's here", FARM_ISOLATION="off").stderr
    assert "error: broken" in site.spawn([site.folder / "it's here/run.sh"]).wait(1).stderr


def test_a_repro_makes_the_same_bytes_as_the_farm(site, cv):
    site.farm("submit", "--tree", cv.tree, "--ops", "GridSample")
    built = next(cv.root.rglob("*_high_performance.o"))
    assert site.farm("repro", "last", built.stem, "kernel").stderr == ""
    site.spawn([site.folder / "kernel/run.sh"], ASCEND_CUSTOM_OPP_PATH="/elsewhere").wait()
    assert (site.folder / "kernel/sandbox/out" / built.name).read_bytes() == built.read_bytes()

    (listing,) = [
        s for s in site.farm("status", "last", "--json").json["steps"] if s["kind"] == "output_json"
    ]
    site.farm("repro", "last", listing["name"], "list")
    assert (
        site.spawn([site.folder / "list/run.sh"]).wait().stdout
        == next(cv.root.rglob(listing["name"])).read_text()
    )


def test_a_jobs_repro_has_its_inputs_and_only_its_variables(site):
    (site.folder / "run.sh").write_text('echo "[$1] [$WORD] [$LEAK]"; exit 7\n')
    (site.folder / "my jobs.toml").write_text("""
        [[job]]
        name = "j"
        command = ["sh", "run.sh", "a $b"]
        inputs = ["run.sh"]
        env = { WORD = "it's", PATH = "bin" }
    """)
    (failure,) = site.farm("run", "my jobs.toml", "--json", code=1).json["failures"]
    script = site.farm(*shlex.split(failure["repro"])[1:]).stdout.split()[-1]
    assert site.spawn([script], LEAK="leaked").wait(7).stdout == "[a $b] [it's] []\n"


def test_bash_completes_commands_flags_and_builds(site):
    script = """
        eval "$(_FARM_COMPLETE=bash_source farm)"
        for line in 'farm statu' 'farm submit --ju' 'farm logs la'; do
            COMP_WORDS=($line) COMPREPLY=(); COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
            _farm_completion farm; echo "${COMPREPLY[@]}"
        done
        farm --version
    """
    shell = site.spawn(["bash", "-c", script], PATH=f"{Path(FARM).parent}:{site.env['PATH']}").wait()
    assert shell.stdout.split()[:4] == ["status", "--junit", "last", "farm"]


def test_every_help_has_an_example_of_its_command():
    for name in COMMANDS:
        text = importlib.import_module(f"farm.cli.{name}").command.help
        assert f"farm {name}" in text.partition("Example")[2], name
