"""`farm wrap` and `farm submit --commands`, on a made-up tree with command lists like upstream's."""

import os
import platform
import pty
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from farm.cann.inputs.tiling_library import BUILT_IN_FOLDER
from farm.cann.plan.invocation import parse_invocation
from tests.cv_tree import CvTree
from tests.harness import FARM, wait_for
from tests.trees import contents


class Listed:
    """A tree whose command lists can be cut down to a few lines."""

    def __init__(self, entry):
        self.entry = entry
        entry.write_commands()
        self.list = entry.root / "opc_cmd/opc_cmd.sh"
        # These begin with the three of GridSample, which opens the tiling library.
        self.lines = self.list.read_text().splitlines()
        self.folder = entry.root / entry.soc / "grid_sample"
        self.sources = entry.tree / "build/tbe/ascendc"
        self.source = entry.source_of("GridSample")

    def keep(self, count):
        self.list.write_text("".join(f"{line}\n" for line in self.lines[:count]))

    def files(self):
        return sorted(path.name for path in self.folder.glob("*"))


@pytest.fixture
def listed(site):
    return Listed(CvTree(site.folder / "cv", kernels=166).source(site))


def script(*lines):
    return "wrap", "--", "bash", "-c", "\n".join(lines)


def kernels(entry):
    return contents(entry.root / entry.soc)


def until(condition):
    return f"until {condition}; do sleep 0.05; done"


def test_wrap_gives_every_kernel_and_shares_its_cache(site, listed):
    cv = listed.entry
    # All at once, and with fewer descriptors than calls.
    limited = ["bash", "-c", 'ulimit -n 160; exec "$@"', "-", FARM, "wrap", "--junit", "junit.xml", "--"]
    xargs = ["xargs", "-a", listed.list, "-d", "\n", "-n1", "-P0", "sh", "-c"]
    wrapped = site.spawn([*limited, *xargs]).wait()
    assert "166 calls of asc_opc: 166 served." in wrapped.stderr
    assert (site.folder / "junit.xml").read_text().count("<testcase") == 166
    made = kernels(cv)

    assert site.farm("submit", "--commands", cv.root, "--json").json["counts"]["cached"] == 166
    cv.check()
    assert kernels(cv) == made
    # With the variable that build.sh sets; and a `farm` within does not take the forwarder for the toolkit.
    inner = f"{FARM} submit --tree {cv.tree} --output ours"
    again = site.farm(*script(listed.lines[0], inner), ASCEND_CUSTOM_OPP_PATH=cv.tree / "build")
    site.farm("compare", cv.root, "ours")
    assert "1 served" in again.stderr
    assert cv.calls()["started"] == 166


def test_the_whole_list_is_queued_and_what_nobody_asked_for_does_not_count(site, listed):
    listed.keep(5)
    listed.entry.control({"match": "^GridSampler", "do": "fail"})
    all_started = until(f"[ $(grep -c start {listed.entry.log}) = 5 ]")
    with_other_flags = f"{listed.lines[1]} --op_debug_config=oom"
    wrapped = site.farm("wrap", "-j1", *script(listed.lines[0], all_started, with_other_flags)[1:])
    assert "succeeded" in wrapped.stderr and "(4 built, 2 not run)" in wrapped.stderr
    assert len(listed.files()) == 4


def test_a_waiting_caller_goes_ahead_of_the_list(site, listed):
    listed.entry.control(seconds=1)
    site.farm("wrap", "-j1", *script(listed.lines[0], listed.lines[-1], listed.lines[-2])[1:])
    assert listed.entry.calls()["started"] < 40
    wait_for(lambda: not site.leftovers())


def test_a_list_that_is_written_again_is_queued_again(site, listed):
    listed.keep(1)
    rewrite = f"echo {shlex.quote(listed.lines[1])} >> {listed.list}"
    second_started = f"{listed.lines[0]}; [ $(grep -c start {listed.entry.log}) = 2 ]"
    site.farm(*script(listed.lines[0], rewrite, until(second_started)))
    assert len(set(listed.entry.started())) == 2 and len(listed.files()) == 2


def test_a_failure_leaves_no_old_files_and_fails_wrap_if_the_command_hides_it(site, listed):
    listed.keep(0)
    control = listed.entry.folder / "control.json"
    wrapped = site.farm(
        *script(
            listed.lines[0],
            f"kernel=$(ls {listed.folder}/*.o); touch ${{kernel%.o}}_deterministic.{{o,json}}",
            listed.lines[0],
            f"echo files $(ls {listed.folder} | wc -l)",
            f"""echo '{{"seconds": 0, "faults": [{{"match": ".", "do": "fail"}}]}}' > {control}""",
            f"echo // >> {listed.source}",
            f"{listed.lines[0]} 2> said || echo status $?",
        ),
        code=1,
    )
    assert "files 2" in wrapped.stdout and "status 1" in wrapped.stdout
    assert "error" in (said := (site.folder / "said").read_text()) and "farm repro" in said
    assert "FARM_SANDBOX" not in wrapped.output + said
    assert listed.files() == []
    assert "The command exited with 0, but its output lacks 1 kernel" in wrapped.stderr


def test_a_call_whose_reader_was_killed_ends_quietly(site, listed):
    listed.keep(0)
    listed.entry.control({"match": ".", "do": "fail"})
    wrapped = site.farm(*script(f"{listed.lines[0]} | true"), code=1)
    assert "BrokenPipe" not in wrapped.stderr and "its output lacks 1 kernel" in wrapped.stderr


def test_a_tree_that_changes_under_the_command_is_read_again(site, listed):
    listed.keep(3)
    tree = listed.entry.tree
    edit = f"""echo '#include "later/new.h"' >> {listed.source}; mkdir {listed.sources}/common/later"""
    header = f"echo // > {listed.sources}/common/later/new.h"
    library = f"echo 1 >> {tree}/build/libophost_cv.so"
    first, rest = listed.lines[0], listed.lines[1:3]
    wrapped = site.farm(*script(first, edit, first, header, first, library, first, *rest))
    assert "6 served" in wrapped.stderr
    (kernel,) = parse_invocation(first.split()[1:], tree).kernels
    assert listed.entry.started().count(kernel.name) == 4
    wrapped_files = kernels(listed.entry)
    site.farm("submit", "--tree", tree, "--ops", "GridSample")
    listed.entry.check("--ops", "GridSample")
    assert kernels(listed.entry) == wrapped_files


def test_the_callers_tiling_library_is_the_one_used(site, listed):
    listed.keep(0)
    listed.entry.run_first('cat "$ASCEND_CUSTOM_OPP_PATH"/op_impl/ai_core/tbe/op_tiling/liboptiling.so')
    library = site.folder / "vendor/op_impl/ai_core/tbe/op_tiling/liboptiling.so"
    library.parent.mkdir(parents=True)
    library.write_text("the vendor's own")
    (listed.entry.tree / "build/libophost_cv.so").unlink()
    wrapped = site.farm(*script(f"ASCEND_CUSTOM_OPP_PATH=vendor {listed.lines[0]}", listed.lines[1]), code=1)
    assert "the vendor's own" in wrapped.stdout
    assert "1 served, 1 failed" in wrapped.stderr and "silently builds wrong kernels" in wrapped.stderr


def test_dumps_go_to_the_debug_dir_and_the_callers_make_variables_go_nowhere(site, listed):
    listed.keep(0)
    listed.entry.run_first("mkdir kernel_meta_x; env > kernel_meta_x/dump.cce")
    ignored = "MAKEFLAGS=-n TILINGKEY_PAR_COMPILE=1 ASCENDC_CCACHE_EXECUTABLE=ccache LD_PRELOAD=libm.so.6"
    dumping = f"{ignored} {listed.lines[0]} --op_debug_config=dump_cce"
    # In the other modes, the worker sets make's variables itself.
    site.farm(*script(f"{dumping} --debug_dir='my dumps'", dumping), FARM_TILING_KEYS="serial")
    dump = (site.folder / "my dumps/kernel_meta_x/dump.cce").read_text()
    assert (site.folder / "kernel_meta_x/dump.cce").read_text() == dump
    assert not any(f"\n{setting}\n" in f"\n{dump}" for setting in ignored.split())


def test_what_is_not_understood_goes_to_the_real_compiler(site, listed):
    listed.entry.run_first('echo "found $(which asc_opc)"')
    calls = [f"{listed.lines[0]} --deterministic=false"] * 2 + [f"ASCENDC_COV=1 {listed.lines[1]}"]
    wrapped = site.farm(*script("set -e", *calls))
    assert wrapped.stdout.count(f"found {listed.entry.folder}/toolkit/bin/asc_opc") == 3
    assert "3 calls of asc_opc: 3 passed to the real compiler." in wrapped.stderr
    assert "2 passed on: --deterministic=false is not supported" in wrapped.stderr
    assert len(listed.files()) == 4


@pytest.mark.slow
def test_a_call_from_another_cmake_folder_gets_that_folders_library(site):
    listed = Listed(nn := CvTree(site.folder / "nn", project="nn").source(site))
    listed.list.unlink()
    line = listed.lines[0]
    debug = shutil.copytree(nn.tree / "build", nn.tree / "build-debug", symlinks=True)
    (debug / "libophost_nn.so").write_text("with debug information")
    link = debug / "opp" / BUILT_IN_FOLDER / platform.machine() / "liboptiling.so"
    link.parent.mkdir(parents=True, exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(debug / "libophost_nn.so")
    # The script of either folder.
    for number, call in enumerate([line.replace(f"{nn.tree}/build/", f"{debug}/"), line]):
        own, wrapped = (
            f"{call.strip()} --output={site.folder}/{name}{number}" for name in ("own", "wrapped")
        )
        site.spawn(["sh", "-c", own], ASCEND_OPP_PATH=debug / "opp").wait()
        assert "1 served" in site.farm(*script(wrapped), ASCEND_OPP_PATH=debug / "opp").stderr
        assert contents(site.folder / f"own{number}") == contents(site.folder / f"wrapped{number}") != {}


def test_sourcing_the_toolkit_does_not_displace_the_forwarder(site, listed):
    (site.folder / "mine.sh").write_text("export MINE=kept\n")
    (site.folder / "set_env.sh").write_text(f"export PATH={listed.entry.folder}/toolkit/bin:$PATH\n")
    wrapped = site.farm(
        *script(
            ". ./set_env.sh; asc_opc --help",
            "prepare() { source ./set_env.sh; }; prepare; asc_opc --help; bash -c 'asc_opc --help'",
            "echo $MINE",
        ),
        BASH_ENV="$PWD/mine.sh",
    )
    assert "3 calls of asc_opc" in wrapped.stderr and "kept" in wrapped.stdout


def test_a_missing_compiler_is_named(site, listed):
    toolkit = f"{listed.entry.folder}/toolkit/bin"
    path = site.env["PATH"].removeprefix(f"{toolkit}:")
    calls = script("asc_opc --help", listed.lines[0])[1:]
    wrapped = site.farm("wrap", "--junit", "junit.xml", *calls, PATH=path, code=1)
    assert 'errors="1"' in (site.folder / "junit.xml").read_text()
    assert "Only the real asc_opc can take this call, and none is on PATH" in wrapped.stderr
    assert "1 failed: No CANN toolkit is on the PATH of farm wrap or of this call" in wrapped.stderr


def test_calls_fail_with_the_reason_when_the_farm_does(site, listed):
    bare = site.folder / "bare"
    bare.mkdir()
    calls = f"{listed.lines[0]}; {listed.lines[1]}; exit 4"
    wrapped = site.farm(
        "wrap", "/bin/sh", "-c", calls, PATH=f"{listed.entry.folder}/toolkit/bin:{bare}", code=4
    )
    assert wrapped.stderr.count("asc_opc: error: redis-server is not on PATH") == 2


def test_the_commands_status_and_streams_are_its_own(site):
    wrapped = subprocess.run(
        [FARM, "wrap", "sh", "-c", "cat; exit 7"], env=site.env, input="typed", capture_output=True, text=True
    )
    assert (wrapped.returncode, wrapped.stdout) == (7, "typed")
    assert "No call of asc_opc reached the farm" in wrapped.stderr
    site.farm(*script("kill -USR1 $$"), code=128 + signal.SIGUSR1)
    assert "Cannot run nonesuch" in site.farm("wrap", "--", "nonesuch", code=2).stderr


def hang(listed):
    listed.keep(0)
    listed.entry.control({"match": ".", "do": "hang"})
    return listed.entry.started


def test_a_killed_forwarder_holds_nothing_up(site, listed):
    hang(listed)
    started = until(f"[ -s {listed.entry.log} ]")
    wrapped = site.farm(*script(f"{listed.lines[0]} &", started, "kill -9 $!; wait"), code=1)
    assert "its output lacks 1 kernel" in wrapped.stderr
    wait_for(lambda: not site.leftovers())


def test_a_killed_wrap_holds_nothing_up(site, listed):
    has_started = hang(listed)
    wrapped = site.start(*script("echo $FARM_WRAP", f"{listed.lines[0]} || {listed.lines[1]} || echo failed"))
    wait_for(has_started)
    wrapped.kill()
    wait_for(lambda: not site.leftovers())
    assert wrapped.stderr.count("farm wrap ended before it answered") == 2 and "failed" in wrapped.stdout
    subprocess.run(["rm", "-r", wrapped.stdout.split()[0]], check=True)


def test_sigterm_reaches_the_command_and_leaves_no_process(site, listed):
    has_started = hang(listed)
    wrapped = site.start(
        *script("(sleep 600 &); echo $FARM_WRAP", f"timeout 2h {listed.lines[0]}; sleep 600")
    )
    wait_for(has_started)
    wrapped.signal(signal.SIGTERM)
    wrapped.wait(128 + signal.SIGTERM)
    wait_for(lambda: not site.leftovers())
    assert not Path(wrapped.stdout.split()[0]).exists()


def test_ctrl_c_at_a_terminal_reaches_the_command_once(site, listed):
    has_started = hang(listed)
    command = script(
        "trap 'echo >> heard' INT", "read word; echo $word > typed", "sleep 600 &", listed.lines[0]
    )
    controller, terminal = pty.openpty()
    login = "import os, signal, sys; signal.signal(2, signal.SIG_DFL); "
    login += "os.dup2(os.open(sys.argv[1], os.O_RDWR), 0); os.execv(sys.argv[2], sys.argv[2:])"
    wrapped = site.spawn([sys.executable, "-c", login, os.ttyname(terminal), FARM, *command])
    os.write(controller, b"hello\n")
    wait_for(has_started)
    os.write(controller, b"\x03")
    wrapped.wait(130)
    assert [(site.folder / name).read_text() for name in ("typed", "heard")] == ["hello\n", "\n"]
    wait_for(lambda: not site.leftovers())
    for descriptor in (controller, terminal):
        os.close(descriptor)


def test_a_host_with_no_toolkit_uses_remote_workers_and_can_be_cancelled(site, listed):
    listed.keep(0)
    listed.entry.control({"match": "^GridSampler", "do": "hang"})
    site.redis()
    site.worker("far", "--soc", listed.entry.soc)
    path = site.env["PATH"].partition(":")[2]
    wrapped = site.start(*script(listed.lines[0], listed.lines[3], "sleep 600"), PATH=path)
    wait_for(lambda: len(listed.files()) == 2 and len(listed.entry.started()) == 2)
    site.farm("cancel", re.search(r"\d{8}-\d{6}-\w+", site.farm("status").stdout)[0])
    assert "Cancelled by" in wrapped.wait(128 + signal.SIGTERM).stderr
    assert "1 served, 1 failed" in wrapped.stderr


def test_command_lists_are_never_run(site, listed):
    listed.list.write_text(listed.list.read_text().replace("\n", "; touch ran\n", 1))
    assert "opc_cmd.sh:1:" in site.farm("submit", "--commands", listed.list.parent, code=2).stderr
    assert not list(site.folder.rglob("ran"))
