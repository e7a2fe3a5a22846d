"""A kernel's tiling keys on real workers: where they run, what is kept, and what each fault costs."""

import glob
import json
import os
import shutil
import signal

import pytest

from farm.cann.names import snake_case
from tests.faults.farm_under_test import DIAGNOSTIC
from tests.faults.tiling_keys.key_farm import (
    LINEAR,
    LINEAR_GRAD,
    OTHER,
    PLAIN,
    TWO_KERNELS,
    counts,
    fault,
    keys,
    submit,
)
from tests.harness import find_process, wait_for
from tests.marks import slow_cases
from tests.nights import write_nightly
from tests.toolkit import struct_line
from tests.unit.cann_trees import append, write


def test_keys_fill_every_slot_of_the_farm_and_no_more(site, farm, cv, key_gate, start_on_a):
    cv.control(keys(9))
    key_gate.hold("a", "b")
    trace, report = site.folder / "trace.json", site.folder / "report.html"
    build, _, _ = start_on_a("--trace", trace, "--report", report, slots=2)
    key_gate.call(4)
    farm.let_beat("a", 1)
    assert sorted(key_gate.workers) == list("aabb")
    wait_for(lambda: "0 compiled, 9 left" in site.farm("status", "last").stdout)
    key_gate.release()
    built = counts(farm, build)["built"]
    assert built.keys() == {"a", "b"} and sum(built.values()) >= 9

    events = json.loads(trace.read_text())["traceEvents"]
    on_tracks = [event for event in events if event.get("cat") == "tiling_keys"]
    assert len({(event["pid"], event["tid"]) for event in on_tracks}) == 4
    assert sum(event["args"]["keys"] for event in on_tracks) >= 9
    assert f"{built['b']} on b" in report.read_text()


def test_a_host_with_room_keeps_its_keys(farm, key_gate, start_on_a):
    key_gate.hold("a", "b")
    build, _, _ = start_on_a(slots=4)
    key_gate.call(4)
    key_gate.release()
    assert counts(farm, build)["built"] == {"a": 4}


def test_a_busy_farm_moves_no_files(farm, gate, key_gate):
    gate.hold("b")
    farm.worker("b")
    other = farm.submit(OTHER)
    gate.call(1)
    key_gate.hold("a")
    farm.worker("a")
    build = farm.submit(PLAIN)
    key_gate.call(1)
    farm.let_beat("b", 2)
    (batch,) = farm.keys("board:*:batch:*")
    assert not farm.redis.client.hexists(batch, "blob")
    gate.release()
    wait_for(lambda: farm.redis.client.hexists(batch, "blob"))
    key_gate.release()
    farm.finish(other, OTHER)
    farm.finish(build, PLAIN)


def test_a_busy_build_keeps_its_keys_at_home_while_it_has_kernels_for_other_workers(farm, gate, key_gate):
    key_gate.hold("a")
    farm.worker("a")
    build = farm.submit(LINEAR)
    key_gate.call(1)
    gate.hold("b")
    farm.worker("b", slots=2)
    gate.call(3)
    farm.let_beat("b", 1)
    (batch,) = farm.keys("board:*:batch:*")
    assert not farm.redis.client.hexists(batch, "blob")
    gate.release(), key_gate.release()
    farm.finish(build, LINEAR)


def test_a_toolkit_at_another_path_takes_keys_and_shares_their_cache(site, farm, cv, gate):
    toolkit = shutil.copytree(cv.folder / "toolkit", cv.folder / "moved", symlinks=True)
    moved = {"ASCEND_HOME_PATH": toolkit, "PATH": f"{toolkit}/bin:{cv.env['PATH']}"}
    site.env |= cv.env
    cv.control(fault(0, "hang", times=1))
    a = farm.worker("a")
    build = farm.submit(PLAIN, "--json")
    hanging = wait_for(lambda: cv.events("key"))[0]
    farm.worker("b", **moved)
    wait_for(lambda: len(farm.keys("store:v1:keys:*")) == 3)
    find_process(hanging["process"]).kill()
    assert counts(farm, build)["built"]["b"] >= 3

    a.signal(signal.SIGTERM)
    a.wait()
    farm.redis.client.delete(*farm.keys("store:v1:results*"))
    again = counts(farm, farm.submit(PLAIN, "--json"))
    assert (again["cached"], again["built"]) == (4, {})


def test_a_new_library_compiles_only_the_keys_whose_struct_changed(site, cv):
    ops = f"{LINEAR},{LINEAR_GRAD}"
    cv.control(keys(2))
    assert submit(site, cv, ops)["tiling_keys"]["total"] == 12
    cv.forget_calls()
    cv.relink()
    explained = site.farm("explain", LINEAR, "--tree", cv.tree).stdout
    assert "the tiling library changed" in explained and "6 tiling keys will come from the cache" in explained
    cv.tree = cv.tree.rename(cv.folder / "moved")
    assert submit(site, cv, ops)["counts"]["built"] == 6
    assert not cv.keys()

    cv.tree = cv.tree.rename(cv.folder / "tree")
    cv.relink(struct_line(LINEAR_GRAD, "NewField"))
    submit(site, cv, ops)
    assert len(cv.keys()) == 6
    assert all(event["kernel"].startswith(LINEAR_GRAD) for event in cv.events("key"))
    cv.check("--ops", ops)


@pytest.mark.slow
def test_wrap_and_nightly_share_the_cache_of_keys(site, cv):
    cv.write_commands()
    cv.control(keys(1))
    commands = (cv.root / "opc_cmd/opc_cmd.sh").read_text().splitlines()
    script = "\n".join(line for line in commands if "--main_func=resize_linear " in line)
    site.farm("wrap", "--", "sh", "-ec", script, ASCEND_CUSTOM_OPP_PATH=cv.tree / "build")
    cv.relink()
    file = write_nightly(site.folder, {"name": "cv", "path": cv.tree, "socs": [cv.soc]})
    assert site.farm("nightly", file, "--json").json["tiling_keys"]["cached"] >= 3
    compiles, key_compiles = cv.started(), [event["kernel"] for event in cv.key_events()]
    kernels = {kernel for kernel in compiles if kernel.startswith(f"{LINEAR}_")}
    assert [(compiles.count(kernel), key_compiles.count(kernel)) for kernel in kernels] == [(2, 1)] * 3
    cv.check()


def test_an_edited_source_compiles_its_keys_again(site, cv):
    submit(site, cv, PLAIN)
    append(cv.source_of(PLAIN), "// edited\n")
    (kernel,) = site.farm("explain", PLAIN, "--tree", cv.tree, "--json", "--allow-stale").json["kernels"]
    assert (kernel["only_library_changed"], kernel["tiling_keys"]) == (False, 4)
    assert submit(site, cv, PLAIN, "--allow-stale")["tiling_keys"]["cached"] == 0
    cv.check("--ops", PLAIN)


def test_the_cache_commands_cover_keys(site, cv):
    submit(site, cv, f"{PLAIN},{OTHER}")
    assert site.farm("cache", "stats", "--json").json["tiling_keys"] == 5
    cv.forget_calls()
    submit(site, cv, PLAIN, "--no-cache")
    site.farm("verify", "--tree", cv.tree, "--ops", PLAIN)
    assert len(cv.keys()) == 8
    assert "1 kernel and 4 tiling keys" in site.farm("cache", "evict", PLAIN, "--tree", cv.tree).stdout
    assert "1 tiling key," in site.farm("cache", "stats").stdout
    site.farm("cache", "evict", "--all")
    assert site.farm("cache", "stats", "--json").json["tiling_keys"] == 0


@pytest.mark.parametrize("ending", ["timed out", *slow_cases("interrupted")])
def test_a_key_that_hangs_ends_with_its_build_and_the_others_are_kept(site, cv, ending):
    cv.control(fault(2, "hang"))
    limit = 10 if ending == "timed out" else 600
    build = site.start("submit", "--tree", cv.tree, "--ops", PLAIN, "-j", 4, "--timeout", limit)
    if ending == "interrupted":
        wait_for(lambda: len(list((site.folder / "home/store").glob("v1/keys/*/[!.]*"))) == 3)
        build.signal(signal.SIGINT)
        build.wait(130)
    else:
        assert "(tiling key 2)" in build.wait(1).stdout and "TIMED OUT" in build.stdout
    wait_for(lambda: not site.leftovers())
    cv.control()
    assert submit(site, cv, PLAIN)["tiling_keys"]["cached"] == 3
    cv.check("--ops", PLAIN)


@pytest.mark.parametrize(
    ("do", "said"),
    [("fail", "undeclared identifier 'planted'"), ("silent", "bisheng exited 0, but it wrote no object")],
)
def test_a_bad_key_fails_its_kernel_at_once_and_is_not_kept(site, cv, do, said):
    cv.control(keys(50), fault(0, "hang"), fault(1, do))
    (failure,) = submit(site, cv, PLAIN, "-j", 2, code=1)["failures"]
    assert said in failure["message"] and "(tiling key 1)" in failure["message"]
    assert len(cv.keys()) < 5 and not site.leftovers()
    assert "tiling key 1" in site.farm("status", "last").stdout
    cv.control(keys(2))
    assert submit(site, cv, PLAIN)["tiling_keys"]["cached"] == 0


def test_kernels_that_fail_alike_in_different_keys_are_reported_once(site, cv):
    first, second = site.farm("plan", "--tree", cv.tree, "--ops", TWO_KERNELS, "--json").json["operators"][0][
        "kernels"
    ]
    cv.control(fault(1, "fail", match=first), fault(2, "fail", match=second))
    build = site.farm("submit", "--tree", cv.tree, "--ops", TWO_KERNELS, "--keep-going", code=1)
    assert build.stdout.count("undeclared identifier") == 1 and "In tiling key" in build.stdout


def test_the_time_limit_is_for_each_key_and_not_for_all(site, cv):
    cv.control(keys(8), seconds=1)
    assert submit(site, cv, PLAIN, "-j", 1, "--timeout", 6)["tiling_keys"]["built"] == {"local": 8}


@pytest.mark.slow
def test_a_key_that_hangs_on_every_worker_times_out(cv, start_on_a):
    cv.control(fault(3, "hang"))
    build, _, _ = start_on_a("--timeout", 8)
    (failure,) = build.wait(1).json["failures"]
    assert "timed out" in failure["message"] and "(tiling key 3)" in failure["message"]


@pytest.mark.parametrize("wrapped", [False, *slow_cases(True)])
def test_trial_compiles_are_cached_and_counted(site, cv, wrapped):
    if wrapped:
        # As ccache does under the compiler's name, it runs the next one on PATH.
        script = '#!/bin/sh\nPATH=$(echo "$PATH" | sed "s|$(dirname "$0"):||") exec bisheng "$@"\n'
        write(site.folder / "front/bisheng", script).chmod(0o755)
        site.env["PATH"] = f"{site.folder}/front:{site.env['PATH']}"
    cv.control(keys(1), {"match": ".", "trial": True})
    assert submit(site, cv, LINEAR)["tiling_keys"]["built"] == {"local": 9} and len(cv.keys()) == 9
    cv.relink()
    assert submit(site, cv, LINEAR)["tiling_keys"]["cached"] == 9 and len(cv.keys()) == 9
    cv.check("--ops", LINEAR)


def test_a_trial_compile_that_fails_gives_its_diagnostic(site, cv):
    cv.control({"match": ".", "trial": True}, fault(0, "fail"))
    (failure,) = submit(site, cv, PLAIN, code=1)["failures"]
    assert "undeclared identifier 'planted'" in failure["message"] and cv.keys() == [0]


def test_the_second_run_of_a_kernel_has_the_diagnostic_too(site, cv, key_gate):
    cv.control({"match": ".", "trial": True})
    key_gate.spoil("local", 'case "$*" in *TRIAL=vec) kill -9 $$;; esac')
    submit(site, cv, PLAIN, code=3)
    key_gate.spoil("local", f'case "$*" in *TRIAL=vec) {DIAGNOSTIC};; esac')
    (failure,) = submit(site, cv, PLAIN, code=1)["failures"]
    assert "error: spoiled" in failure["message"] and len(cv.started()) == 5


def test_a_script_that_finds_its_headers_from_bishengs_place_sees_the_real_one(site, cv):
    script = cv.tree / f"build/tbe/dynamic/{snake_case(PLAIN)}.py"
    append(script, f"\nimport shutil\nassert shutil.which('bisheng') == '{cv.home}/bin/bisheng'\n")
    cv.control({"match": ".", "trial": True})
    assert submit(site, cv, PLAIN, "--allow-stale")["tiling_keys"]["total"] == 4


def test_a_killed_key_is_retried_alone(site, cv):
    cv.control(fault(1, "kill", times=2))
    assert submit(site, cv, PLAIN)["tiling_keys"]["repeated"] == 2
    assert (len(cv.started()), sorted(cv.keys())) == (1, [0, 1, 1, 1, 2, 3])
    cv.check("--ops", PLAIN)


def test_a_killed_key_alone_gets_twice_the_memory(farm, cv, key_gate):
    cv.control(keys(3))
    key_gate.hold("a")
    farm.worker("a", slots=4, FARM_MEMORY="3500MiB")
    build = farm.submit(PLAIN, FARM_DEFAULT_MEMORY="1GiB")
    os.killpg(os.getpgid(key_gate.call(3).pid), signal.SIGKILL)
    farm.let_beat("a", 2)
    assert len(key_gate.calls) == 3
    key_gate.release()
    farm.finish(build, PLAIN)


def test_a_key_that_is_always_killed_ends_the_build(site, cv):
    cv.control(fault(1, "kill"))
    (failure,) = submit(site, cv, PLAIN, code=3)["failures"]
    assert "bisheng died of signal 9 (Killed) (tiling key 1)" in failure["message"]


def test_a_recipes_second_command_runs_if_its_first_fails(site, cv, gate, key_gate):
    """The Ascend 310P's recipes are like this."""
    command = "$(command -v bisheng) -c -o $PWD/k.o -DTILING_KEY_VAR=77UL"
    makefile = f"ALL: k_77\\n\\nk_77:\\n\\t{command} 2>/dev/null || {command} -DSECOND\\n"
    gate.spoil("local", f'printf "{makefile}" > k.mk; make -f k.mk; grep -q second k.o || exit 1')
    key_gate.spoil("local", 'case "$*" in *SECOND) echo second > $3; exit;; *=77UL) exit 1;; esac')
    assert submit(site, cv, PLAIN)["tiling_keys"]["built"] == {"local": 5}


def test_a_key_that_fails_only_on_another_host_does_not_fail_the_kernel(farm, key_gate, start_on_a):
    key_gate.spoil("b", DIAGNOSTIC)
    key_gate.hold("a")
    build, _, _ = start_on_a()
    wait_for(lambda: "b" in key_gate.workers)
    farm.let_beat("b", 2)
    key_gate.release()
    assert counts(farm, build)["built"] == {"a": 4}
    assert key_gate.workers.count("b") == 1


@pytest.mark.parametrize("fate", ["dies", "is slow", "is stopped"])
def test_the_keys_of_a_lost_helper_are_compiled_again(site, farm, cv, key_gate, start_on_a, fate):
    key_gate.hold("a", "b")
    build, _, b = start_on_a()
    key_gate.call(2)
    if fate == "dies":
        b.kill()
    if fate == "is stopped":
        b.signal(signal.SIGINT)
        wait_for(lambda: farm.paused("b"))
        b.signal(signal.SIGINT)
    key_gate.release("a")
    found = counts(farm, build)
    assert (found["built"], found["repeated"], len(cv.started())) == ({"a": 4}, 1, 1)
    wait_for(lambda: not any(call.is_running for call in key_gate.calls))
    wait_for(lambda: not glob.glob(f"{site.folder}/b/scratch/*/*/*/*/sandbox/build"))


def test_when_a_kernels_worker_dies_its_finished_keys_serve_the_next_attempt(farm, key_gate, start_on_a):
    key_gate.hold("a")
    build, a, _ = start_on_a()
    wait_for(lambda: len(farm.keys("store:v1:keys:*")) == 3)
    a.kill()
    found = counts(farm, build)
    assert (found["cached"], found["built"], key_gate.workers.count("b")) == (0, {"b": 4}, 4)


def test_helpers_stop_the_keys_of_a_worker_that_has_died(farm, key_gate, start_on_a):
    key_gate.hold("a", "b")
    build, a, _ = start_on_a()
    key_gate.call(2)
    a.kill()
    first_calls = key_gate.calls
    wait_for(lambda: not any(call.is_running for call in first_calls))
    key_gate.release()
    assert counts(farm, build)["built"] == {"b": 4}


def test_a_redis_that_restarts_empty_costs_a_batch_nothing_but_time(farm, key_gate, start_on_a):
    key_gate.hold("a", "b")
    build, _, _ = start_on_a()
    key_gate.call(2)
    farm.redis.client.flushall()
    key_gate.release()
    assert counts(farm, build)["left"] == 0


def test_a_kernel_that_no_build_wants_ends_even_if_redis_has_evicted_the_list_of_its_tickets(farm, key_gate):
    key_gate.hold("a")
    farm.worker("a")
    build = farm.submit(PLAIN)
    key_gate.call(1)
    build.kill()
    farm.redis.client.delete(*farm.keys("board:*:posted:*"))
    wait_for(lambda: not farm.keys("board:*:build:*"))
    key_gate.release()
    wait_for(lambda: not farm.board.workers()[0].running, patience=30)


def test_a_worker_that_is_told_to_stop_finishes_its_kernels_keys(farm, key_gate):
    key_gate.hold("a")
    worker = farm.worker("a")
    build = farm.submit(PLAIN, "--json")
    key_gate.call(1)
    worker.signal(signal.SIGTERM)
    wait_for(lambda: farm.paused("a"))
    key_gate.release()
    worker.wait()
    assert len(farm.keys("store:v1:keys:*")) == 4
    farm.worker("b")
    assert counts(farm, build)["built"] == {"a": 4}


def test_a_nightly_lends_its_only_slot_between_keys_and_that_time_is_not_counted(farm, cv, gate, key_gate):
    key_gate.hold("a")
    farm.worker("a")
    nightly = farm.submit(PLAIN, "--priority", "nightly", "--timeout", 12)
    key_gate.call(1)
    gate.hold("a")
    developer = farm.submit(OTHER)
    wait_for(lambda: any(queue.steps for queue in farm.board.queues()))
    key_gate.release()
    gate.call(2)
    farm.let_beat("a", 13)
    gate.release()
    farm.finish(developer, OTHER)
    farm.finish(nightly, PLAIN)
    kernels = [event["kernel"] for event in cv.key_events()]
    assert [kernel.startswith(OTHER) for kernel in kernels] == [False, True, False, False, False]


def test_no_nightly_step_takes_the_slot_that_an_interactive_kernel_will_link_in(
    farm, gate, key_gate, start_on_a
):
    key_gate.hold("a", "b")
    developer, _, _ = start_on_a()
    key_gate.call(2)
    gate.hold("a", "b")
    farm.submit(OTHER, "--priority", "nightly")
    wait_for(lambda: any(queue.steps for queue in farm.board.queues()))
    key_gate.release("a")
    farm.finish(developer, PLAIN)


def test_a_nightlys_kernel_that_a_developer_has_joined_links_in_an_interactive_slot(
    site, farm, cv, gate, key_gate
):
    cv.control(keys(1))
    key_gate.hold("a")
    gate.hold("a")
    farm.worker("a", slots=3, FARM_INTERACTIVE_SLOTS=2)
    farm.submit(PLAIN, "--priority", "nightly")
    gate.call(1)
    developer = farm.submit(PLAIN, "--output", site.folder / "other")
    (ticket,) = farm.keys("board:*:ticket:*")
    wait_for(lambda: sum(b"want:" in field for field in farm.redis.client.hkeys(ticket)) == 2)
    gate.release()
    key_gate.call(1)
    gate.hold("a")
    farm.submit(OTHER, "--priority", "nightly")
    gate.call(2)
    key_gate.release()
    developer.wait()


def test_make_gets_no_further_slot_while_a_step_of_a_higher_priority_needs_room(farm, cv, gate, key_gate):
    cv.control(keys(12))
    key_gate.hold("a")
    farm.worker("a", slots=3, FARM_MEMORY="2500MiB")
    farm.submit(PLAIN, "--priority", "nightly", FARM_DEFAULT_MEMORY="500MiB", FARM_TILING_KEYS="host")
    key_gate.call(3)
    farm.submit(OTHER, FARM_DEFAULT_MEMORY="1800MiB")
    wait_for(lambda: any(queue.steps for queue in farm.board.queues()))
    # Keys end one at a time, so that there is never room unless it is kept.
    key_gate.spoil("a", "flock $gate/one.lock sleep 1.5")
    counted = gate.folder / "keys-so-far"
    gate.spoil("a", f"wc -l < {key_gate.folder}/calls >> {counted}")
    key_gate.release()
    assert int(wait_for(lambda: counted.exists() and counted.read_text().split())[0]) < 8


@pytest.mark.parametrize("mode", ["farm", "host"])
def test_keys_are_admitted_by_memory(farm, key_gate, mode):
    key_gate.hold("a")
    farm.worker("a", slots=4, FARM_MEMORY="2500MiB")
    build = farm.submit(PLAIN, FARM_DEFAULT_MEMORY="1GiB", FARM_TILING_KEYS=mode)
    key_gate.call(2)
    farm.let_beat("a", 2)
    assert len(key_gate.calls) == 2
    key_gate.release()
    farm.finish(build, PLAIN)


@pytest.mark.parametrize("why", ["another shape", *slow_cases("the setting", "dumps")])
def test_the_real_make_gets_the_idle_slots_of_its_own_host(site, farm, cv, gate, key_gate, start_on_a, why):
    cv.control(keys(8))
    if why == "another shape":
        (prefix := site.folder / "ccache").write_text('#!/bin/sh\nexec "$@"\n')
        prefix.chmod(0o755)
        gate.spoil("a", f"export ASCENDC_CCACHE_EXECUTABLE={prefix}")
    key_gate.hold("a")
    flags = ["--dump-cce"] if why == "dumps" else []
    build, _, _ = start_on_a(*flags, slots=3, FARM_TILING_KEYS="host" if why == "the setting" else "farm")
    key_gate.call(3)
    farm.let_beat("a", 1)
    assert key_gate.workers == "aaa"
    assert [worker.busy for worker in farm.board.workers()] == [3, 0]
    key_gate.release()
    assert build.wait().json["tiling_keys"] is None
    assert key_gate.workers == "a" * 8
    assert ("ccache is not the compiler" in site.farm("logs", "last").stdout) == (why == "another shape")
    wait_for(lambda: not any(worker.busy for worker in farm.board.workers()))


def test_a_worker_whose_setting_is_serial_neither_gives_nor_takes_keys(farm, key_gate, start_on_a):
    key_gate.hold("a")
    build, a, _ = start_on_a(slots=2, b_env={"FARM_TILING_KEYS": "serial"})
    key_gate.call(2)
    farm.let_beat("b", 2)
    assert not farm.redis.client.hexists(*farm.keys("board:*:batch:*"), "blob")
    key_gate.release()
    assert counts(farm, build)["built"] == {"a": 4}
    a.kill()
    assert counts(farm, farm.submit(OTHER, "--json"), OTHER) is None


def test_a_make_that_is_killed_lets_no_half_finished_kernel_through(farm, cv, key_gate):
    key_gate.hold("a")
    worker = farm.worker("a")
    build = farm.submit(PLAIN)
    key_gate.call(1)
    (make,) = [one for one in worker.descendants() if "bin/shim.py" in " ".join(one.cmdline())]
    make.kill()
    key_gate.call(2)
    key_gate.release()
    farm.finish(build, PLAIN)
    assert len(cv.started()) == 2


@pytest.mark.parametrize(
    ("spoiler", "said"),
    [
        ("", "the bytes of a serial compile (4 tiling keys)"),
        ('[ -n "$MAKELEVEL" ] || set -- "$@" -DNOT_UNDER_MAKE', 'Set tiling_keys = "host"'),
        # Only the kernel's own sandbox has its entry of the binary JSON, which no command names.
        ('[ -e ../kernel.json ] || set -- "$@" -DELSEWHERE', 'Set tiling_keys = "host"'),
    ],
)
def test_doctor_compiles_both_ways_and_names_the_setting_if_they_differ(site, cv, key_gate, spoiler, said):
    key_gate.spoil("local", spoiler)
    doctor = site.farm("doctor", "--tree", cv.tree, "--ops", PLAIN, "--json", code=1 if spoiler else 0)
    (check,) = [check for check in doctor.json["findings"] if check["check"] == "compile.tiling-keys"]
    assert said in check["text"] + check["fix"]
    assert len(cv.keys()) == 8


def test_keys_that_other_workers_have_compiled_get_into_the_kernels_pack(
    site, bucket, farm, cv, key_gate, start_on_a
):
    site.env["FARM_STORE"] = bucket.url
    key_gate.hold("a")
    build, _, _ = start_on_a()
    wait_for(lambda: "b" in key_gate.workers)
    key_gate.release()
    assert counts(farm, build)["built"]["b"] > 0
    for name in bucket.names("results") + bucket.names("packs") + bucket.names("keys"):
        bucket.call("delete_object", Key=name)
    again = submit(site, cv, PLAIN, FARM_REDIS_URL="", FARM_HOME=site.folder / "fresh")
    assert again["tiling_keys"]["cached"] == again["tiling_keys"]["total"] == 4
