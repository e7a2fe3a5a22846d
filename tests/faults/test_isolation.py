"""What a compile, a tiling key and a job can reach of their worker's host, and what they cannot."""

import json
import shutil
import socket
from pathlib import Path

import psutil
import pytest

from tests.cv_tree import CvTree
from tests.faults.cluster import covering
from tests.faults.farm_under_test import ONE, THREE, TWO, logged
from tests.faults.gate import Gate
from tests.harness import FARM, wait_for
from tests.job_files import contents, output_of, path_with, program, shell, write_jobs
from tests.marks import slow_cases
from tests.toolkit import Toolkit
from tests.trees import contents as kernels_in
from tests.unit.cann_trees import write

SECRET = "xyzzy-plugh"
# Another user than root, who still owns this user's files.
AS_A_USER = ["unshare", "--map-user=1234", "--map-group=1234"]
# It prints the names of the things that it has got. Its argument names the test's own files and servers.
ATTEMPTS = """
import glob, json, os, socket, sys
given, got = json.loads(sys.argv[1]), []

def attempt(name, call):
    try:
        got.extend([name] if call() is not False else [])
    except OSError:
        pass

def shows_secret(path):
    try:
        return given["secret"] in open(path, errors="replace").read()
    except OSError:
        return False

attempt("network", lambda: socket.create_connection(("127.0.0.1", given["port"])))
attempt("abstract socket", lambda: socket.socket(socket.AF_UNIX).connect("\\0" + given["abstract"]))
attempt("process", lambda: open(f"/proc/{given['process']}/cmdline").read().startswith("sleep"))
attempt("variables", lambda: any(map(shows_secret, glob.glob("/proc/[0-9]*/environ"))))
attempt("rights", lambda: int(open("/proc/self/status").read().split("CapEff:")[1].split()[0], 16) > 2)
attempt("cache", lambda: bool(glob.glob(given["cache"])))
for name, path in given["read"].items():
    attempt(name, lambda: bool(open(path).read()))
for name, path in given["write"].items():
    attempt(name, lambda: open(path, "a").close())
print(json.dumps(sorted(got)))
"""


@pytest.fixture
def cv(site):
    """Its compiles see only what they need, and not the whole site as in other tests."""
    cv = CvTree(site.folder / "cv", tiling_keys=True).source(site)
    site.env["FARM_SANDBOX_WRITE"] = f"{cv.folder},{site.folder}/asc_opc-gate,{site.folder}/bisheng-gate"
    return cv


@pytest.fixture
def forbidden(site, farm, cv):
    """A command that tries each thing, and the variables of a worker that has them."""
    # Its own, since a step that is not isolated sees the processes of other tests.
    secret = f"{SECRET}-{site.folder.name}"
    settings = write(site.folder / "settings/farm.toml", f'cache_from = ["redis://:{secret}@127.0.0.1:1"]')
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket(socket.AF_UNIX) as abstract:
        abstract.bind(f"\0{site.folder}")
        abstract.listen()
        given = {
            "secret": secret,
            "port": server.getsockname()[1],
            "abstract": str(site.folder),
            "process": site.spawn(["sleep", 600]).pid,
            "cache": f"{site.folder}/a/scratch/*/*/*/inputs/*",
            "read": {"settings": str(settings), "other file": str(write(site.folder / "notes", "mine"))},
            "write": {"toolkit": f"{cv.home}/new", "other folder": f"{site.folder}/output/new"},
        }
        script = write(cv.folder / "attempts.py", ATTEMPTS)
        secrets = {
            "FARM_STORE": farm.redis.url.replace("//", f"//default:{secret}@"),
            "AWS_SECRET_ACCESS_KEY": secret,
        }
        yield f"python3 {script} '{json.dumps(given)}'", {"FARM_CONFIG": settings, **secrets}


def start_worker(site, cv, before=(), **env):
    args = [*before, FARM, "worker", "--name", "a", "--soc", cv.soc, "--slots", 2]
    logged(worker := site.spawn(args, FARM_HOME=site.folder / "a", **env), "worker_started")
    return worker


def test_a_program_outside_farm_gets_all_that_is_forbidden(site, cv, forbidden):
    """Otherwise a slip in an attempt would pass for a guard."""
    write(site.folder / "a/scratch/of/this/worker/inputs/copy", "copy")
    (site.folder / "output").mkdir(exist_ok=True)
    attempts, env = forbidden
    got = json.loads(site.spawn(["unshare", "--map-root-user", "sh", "-c", attempts], **env).wait().stdout)
    assert got == sorted([*EVERYTHING, "rights", "variables"])


EVERYTHING = [
    "abstract socket",
    "cache",
    "network",
    "other file",
    "other folder",
    "process",
    "settings",
    "toolkit",
]


@pytest.mark.parametrize(
    ("isolation", "before"),
    [("required", []), ("required", AS_A_USER), ("off", [])],
    ids=["as is", "user", "off"],
)
def test_a_compile_and_a_key_get_nothing_that_is_forbidden(
    site, farm, cv, gate, forbidden, isolation, before
):
    attempts, env = forbidden
    inputs = "for file in ../kernel.json ../new; do (: >> $file) 2> /dev/null && echo $file; done"
    for one in (gate, Gate(site, cv, "bisheng")):
        one.spoil("a", f"{attempts} > {one.folder}/got; {inputs} > {one.folder}/wrote")
    start_worker(site, cv, before, FARM_ISOLATION=isolation, **env)
    farm.finish(farm.submit(ONE), ONE)
    for name in ("asc_opc", "bisheng"):
        got = json.loads((site.folder / f"{name}-gate/got").read_text())
        assert set(got) - ({"rights"} if isolation == "off" else set()) == set(
            EVERYTHING if isolation == "off" else []
        )
        wrote = (site.folder / f"{name}-gate/wrote").read_text()
        assert "../new" in wrote if isolation == "off" else not wrote


@pytest.mark.parametrize(
    ("isolation", "before"), [("auto", AS_A_USER), ("off", AS_A_USER)], ids=["auto", "off"]
)
def test_a_job_keeps_the_host_but_not_the_workers_secrets(site, farm, cv, forbidden, isolation, before):
    attempts, env = forbidden
    worker = start_worker(site, cv, before, FARM_ISOLATION=isolation, **env)
    file = write(site.folder / "jobs/input", "input").with_name("jobs.toml")
    script = f"{attempts} > got; ! head -c 1 /proc/{worker.pid}/maps"
    site.farm("run", write_jobs(file, shell("try", script, inputs=["input"], outputs=["got"])))
    got = json.loads(contents(output_of(file) / "try")["got"])
    kept = ["abstract socket", "network", "other file", "other folder", "toolkit"]
    assert got == (EVERYTHING if isolation == "off" else kept)


def test_a_job_gets_a_listed_folder_within_a_hidden_one_with_the_listed_rights(site):
    hidden = write(site.folder / "hidden/notes", "notes").parent
    shown = write(hidden / "tools/file", "tool").parent
    script = f"cat {shown}/file {hidden}/notes > seen; ! touch {shown}/file && ! touch {hidden}/lost"
    file = write_jobs(site.folder / "jobs/jobs.toml", shell("try", f"set +e; {script}", outputs=["seen"]))
    site.farm("run", file, FARM_SANDBOX_HIDE=hidden, FARM_SANDBOX_READ=shown)
    assert contents(output_of(file) / "try")["seen"] == b"tool"


def test_a_job_leads_its_process_group_and_keeps_its_exit_status(site):
    scripts = {
        "all": """sleep 600 & trap 'trap "" TERM; kill 0; wait' EXIT""",
        "group": "sleep 600 & trap '' TERM; kill -- -$$",
        "own": "exit 150",
    }
    file = write_jobs(site.folder / "jobs/jobs.toml", *(shell(*job) for job in scripts.items()))
    said = site.farm("run", file, "--keep-going", code=1).stdout
    assert "the command exited 150" in said and "2 built, 1 failed" in said


def test_a_key_that_cannot_join_its_sandbox_is_tried_again(namespaces, site, farm, cv):
    """As when the process that keeps it open is killed at that moment."""
    fails, real = site.folder / "fails", shutil.copy("/usr/bin/nsenter", site.folder)
    script = f'rm {fails} 2> /dev/null && set -- --target=2147483647 --mount true; exec {real} "$@"'
    program(site.folder / "bin", "nsenter", script)
    nsenter = site.folder / "bin/nsenter"
    farm.confined_worker("a", ["sh", "-c", f'mount --bind {nsenter} /usr/bin/nsenter; exec "$@"', "sh"])
    fails.touch()
    farm.finish(farm.submit(TWO), TWO)
    assert not fails.exists()


def test_an_embedded_job_cannot_read_the_submitters_key_or_settings(site, bucket):
    settings = write(site.folder / "jobs/farm.toml", "slots = 1")
    script = f"cat {settings} /proc/[0-9]*/environ > seen 2> /dev/null || true"
    file = write_jobs(settings.with_name("jobs.toml"), shell("try", script, outputs=["seen"]))
    key = site.env["AWS_SECRET_ACCESS_KEY"]
    # This process has the key too, so the command gets processes of its own.
    alone = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc", FARM, "run", file]
    for isolation in ("auto", "off"):
        site.spawn(alone, FARM_STORE=bucket.url, FARM_ISOLATION=isolation).wait()
        seen = contents(output_of(file) / "try")["seen"].decode()
        assert "TMPDIR=" in seen and f"={key}\0" not in seen and ("slots = 1" in seen) == (isolation == "off")


def test_the_worker_follows_no_link_that_a_compile_leaves_for_it(site, farm, cv):
    secret, key_gate = write(site.folder / "notes", SECRET), Gate(site, cv, "bisheng")
    key_gate.spoil("a", f'while [ "$1" != -o ]; do shift; done; exec ln -s {secret} "$2"')
    farm.worker("a")
    assert "is behind a link, or outside the sandbox" in farm.submit(ONE).wait(1).stdout
    assert not farm.keys("store:v1:keys:*")


@pytest.mark.parametrize("isolation", ["auto", *slow_cases("off")])
def test_two_workers_give_equal_bytes_for_a_kernel_with_an_assert(site, farm, cv, isolation):
    cv.control({"match": ".", "do": "assert"})
    site.env["FARM_ISOLATION"] = isolation
    farm.worker("a")
    farm.submit(TWO).wait()
    first = kernels_in(cv.root)
    site.farm("drain", "a")
    farm.worker("b")
    site.farm("verify", "--tree", cv.tree, "--ops", TWO, code=int(isolation == "off"))
    farm.submit(TWO, "--no-cache").wait()
    assert (kernels_in(cv.root) == first) == (isolation == "auto")
    assert all(b"/build/tbe/ascendc/" in data for name, data in first.items() if name.endswith(".o"))


def test_a_result_from_a_plain_folder_is_a_hit_for_an_isolated_build(site, cv):
    submit = ("submit", "--tree", cv.tree, "--ops", TWO, "--json")
    site.farm(*submit, FARM_ISOLATION="off")
    assert site.farm(*submit, FARM_ISOLATION="required").json["counts"]["cached"] == 2


def test_a_failure_for_a_file_that_only_the_sandbox_lacks_names_the_setting(site, cv):
    licence = write(site.folder / "licence/key", "granted")
    cv.run_first(f"cat {licence} && echo used >> {licence} || exit")
    submit = ("submit", "--tree", cv.tree, "--ops", ONE)
    said = site.farm(*submit, code=1).stdout
    assert f"The worker has {licence}, but a compile does not see it" in said and "sandbox_read" in said
    site.env["FARM_SANDBOX_READ"] += f",{licence.parent}"
    assert f"Add {licence.parent} to the worker's sandbox_write" in site.farm(*submit, code=1).stdout
    site.env["FARM_SANDBOX_WRITE"] += f",{licence.parent}"
    site.farm(*submit)
    assert licence.read_text() == "grantedused\n"


def test_repro_runs_the_same_sandbox(site, cv):
    cv.control({"match": ".", "do": "assert"})
    cv.run_first(f"[ ! -e {site.folder}/output ] || exit")
    build = site.farm("submit", "--tree", cv.tree, "--ops", ONE, "--json").json["build"]
    (built,) = cv.root.rglob("*.o")
    site.farm("repro", build, built.stem, folder := site.folder / "with spaces")
    site.spawn([folder / "run.sh"]).wait()
    assert (folder / "sandbox/out" / built.name).read_bytes() == built.read_bytes()


def test_a_host_that_forbids_namespaces_says_so_everywhere_and_builds(site, farm, cv):
    site.env["PATH"] = path_with(
        site, "bwrap", "echo 'bwrap: No permissions to create new namespace' >&2; exit 1"
    )
    cause, cure = "the host forbids namespaces (bwrap: No permissions", "sysctl user.max_user_namespaces"
    refused = site.farm("worker", "--soc", cv.soc, code=3, FARM_ISOLATION="required").stderr
    farm.worker("a")
    farm.finish(build := farm.submit(ONE), ONE)
    assert "Not isolated on a, since" in build.stdout
    for said in (refused, build.stdout, site.farm("workers").stdout, site.farm("doctor").stdout):
        assert cause in said and cure in said
    demanding = farm.submit(TWO, FARM_ISOLATION="required", FARM_WORKER_GRACE=1).wait(3).stdout
    assert "isolation on" in demanding and "not isolated" in demanding


def test_a_worker_leaves_no_dead_process_and_learns_a_brief_peak(site, farm, cv):
    cv.control({"match": ".", "key": 0, "mb": 80})
    worker = farm.worker("a", slots=2)
    farm.finish(farm.submit(THREE), THREE)
    steps = site.farm("status", "last", "--json").json["steps"]
    assert all(step["memory"] > 80 << 20 for step in steps if step["kind"] == "compile")
    wait_for(lambda: len(psutil.Process(worker.pid).children()) == 1)


@pytest.mark.parametrize("isolation", ["auto", *slow_cases("off")])
@pytest.mark.parametrize(
    ("flood", "code", "words"),
    [
        ("yes 'one more line' | head -c 200000000; exit 1", 1, "one more line"),
        ("cat /dev/zero > filler; sleep 600", 3, "the scratch disk is full, after it wrote"),
        ("exec > filler; rm filler; cat /dev/zero; sleep 600", 3, "the scratch disk is full, after it wrote"),
        ("seq 100000 | xargs touch; sleep 600", 3, "the scratch disk is full, after it wrote"),
    ],
    ids=["log", "disk", "deleted file", "empty files"],
)
def test_a_step_that_prints_or_writes_too_much_fails_alone(
    namespaces, site, farm, cv, gate, isolation, flood, code, words
):
    scratch, go = site.folder / "small", gate.folder / "go"
    settings = {"FARM_SCRATCH": scratch, "FARM_MIN_FREE_DISK": "16MiB", "FARM_ISOLATION": isolation}
    worker = farm.confined_worker(
        "a", covering([scratch], "size=64m,nr_inodes=8000"), FARM_SLOTS=3, **settings
    )
    # The other build's compiles write all the time, so they meet the full disk if it comes to that.
    patient = f"until [ -e {go} ]; do head -c 50000 /dev/zero > note || exit; sleep 0.01; done"
    gate.spoil("a", f'case "$1" in */iou3*) {flood} ;; *) {patient} ;; esac')
    other = farm.submit(TWO, "--output", site.folder / "other", FARM_WORKER_GRACE=10)
    gate.call(2)
    assert words in farm.submit(ONE).wait(code).stdout
    go.touch()
    other.wait()
    cv.check("--ops", TWO, "--output", site.folder / "other")
    assert ("disk_filled_by_step" in worker.stderr) == (code == 3)


def with_cards(site, *command, manager=None):
    """On a host that has eight made-up cards. With a `manager`, it seems to have the real driver."""
    dev = site.folder / "dev"
    for name in ("null", "zero", "urandom", "davinci_manager", *(f"davinci{number}" for number in range(8))):
        write(dev / name, "")
    devices = {name: name for name in ("null", "zero", "urandom")} | (
        {"davinci_manager": manager} if manager else {}
    )
    mounts = [f"mount --bind /dev/{source} {dev}/{name}" for name, source in devices.items()]
    return [
        "unshare",
        "--mount",
        "sh",
        "-c",
        " && ".join([*mounts, f"mount --rbind {dev} /dev", 'exec "$@"']),
        "sh",
        *command,
    ]


def test_jobs_get_only_the_cards_that_the_worker_was_given(namespaces, site):
    script = 'echo "$1 $ASCEND_RT_VISIBLE_DEVICES" > ids'
    jobs = (
        shell("both", script, "{device}", devices=2, outputs=["ids"]),
        shell("any", script, outputs=["ids"]),
    )
    file = write_jobs(site.folder / "jobs/jobs.toml", *jobs)
    site.spawn(with_cards(site, FARM, "run", file), ASCEND_RT_VISIBLE_DEVICES="6,7").wait()
    assert contents(output_of(file), "ids") == {"both/ids": b"6,7 6,7\n", "any/ids": b" 6,7\n"}
    write_jobs(file, shell("three", "true", devices=3))
    said = site.spawn(with_cards(site, FARM, "run", file), ASCEND_RT_VISIBLE_DEVICES="6,7").wait(3).stdout
    assert "no worker has 3 devices" in said


def test_a_job_that_uses_real_cards_stays_in_the_workers_mount_namespace(namespaces, site):
    script = "readlink /proc/self/ns/mnt > namespace"
    jobs = [
        shell(name, script, devices=count, outputs=["namespace"])
        for name, count in (("card", 1), ("none", 0))
    ]
    file = write_jobs(site.folder / "jobs/jobs.toml", *jobs)
    command = with_cards(site, "sh", "-c", f'{script}; exec "$@"', "sh", FARM, "run", file, manager="null")
    assert "since a job uses Ascend cards" in site.spawn(command).wait().stdout
    found, own = contents(output_of(file), "namespace"), (site.folder / "namespace").read_bytes()
    assert found["card/namespace"] == own != found["none/namespace"]


def test_doctor_tries_the_cards_and_every_host_names_a_host_whose_probe_fails(namespaces, site):
    site.redis()
    broken = {"PATH": path_with(site, "npu-smi", "echo 'dcmi module initialize failed'; exit 187")}
    command = with_cards(site, "setpriv", "--bounding-set=-dac_override,-dac_read_search", FARM, "doctor")
    assert "dcmi module initialize failed" in site.spawn(command, **broken).wait(None).stdout
    Path(site.folder, "dev/davinci3").chmod(0)
    said = site.spawn(command).wait(None).stdout
    assert "cannot open /dev/davinci3: Permission denied" in said and "Add this user to its group" in said

    site.worker("good", PATH=path_with(site, "npu-smi", "true"), FARM_DEVICES="0")
    site.worker("locked", FARM_DEVICES="1", **broken)
    site.worker("plain")
    file = write_jobs(
        site.folder / "jobs/jobs.toml", shell("check", "true", requires=["npu"], on="every-host")
    )
    (warning,) = site.farm("run", file, "--json").json["warnings"]
    assert "leaves out locked, which has 1 device" in warning and "dcmi module initialize failed" in warning


@pytest.mark.parametrize("word", ["-DPLAIN", "-MD"], ids=["by farm", "by the real make"])
def test_nothing_is_cached_of_keys_that_name_a_file_outside(site, cv, word):
    header = write(cv.folder / "site/patch.h", "// one")
    Toolkit(cv.home, forced_header=str(header), options=[word])
    for text in ("// one", "// two"):
        header.write_text(text)
        summary = site.farm("submit", "--tree", cv.tree, "--ops", TWO, "--json").json
        cv.check("--ops", TWO)
        assert summary["counts"]["built"] == 2 and f"name {header} are not cached" in summary["warnings"][0]
