"""The files in configs/jobs/, unchanged, against small programs. A script stands in for npu-smi."""

import os
import shutil
import sys

from tests.job_files import contents, counts, example, need_two_cores, output_of, path_with

CASES = ("00_basic_matmul", "08_grouped_matmul")
REPORT = "threads {threads}\ndefault 2\ncores 2\ndevice 0\nvisible {id}\nran on {id}\n"


def test_a_library_is_built_for_each_case_and_skipped_without_an_npu(site):
    need_two_cores()
    file = example(site, "kernel-library")
    sources, output = contents(file.parent / "include"), output_of(file)
    site.env["PATH"] = path_with(site, "npu-smi", 'test "$1" = info')

    assert counts(site.farm("run", file, "--json")) == {"built": 2}
    for case in CASES:
        (library,) = contents(output / f"catlass-{case}").items()
        assert library[0] == "build/lib64/libkernels.so" and case.encode() in library[1]
        assert f"tuned {case}" in (output / f"job_logs/catlass-{case}.log").read_text()
    assert contents(file.parent / "include") == sources

    without = site.farm("run", file, "--json", PATH=path_with(site, "npu-smi", "exit 1"))
    assert counts(without) == {"skipped": 2}
    assert "SKIPPED: catlass-00_basic_matmul: no worker has label npu" in without.stderr
    assert "the previous files were kept: catlass-" in without.stderr
    assert len(contents(output, "*.so")) == len(CASES)


def test_golden_data_equals_a_run_by_hand_and_is_remade_when_a_package_changes(site):
    file, calls, packages = example(site, "golden-data"), site.folder / "calls", site.folder / "packages"
    packages.write_text("numpy==1\n")
    python = f'[ "$2" = pip ] && exec cat {packages}\necho "$1" >> {calls}\nexec {sys.executable} "$@"'
    site.env["PATH"] = path_with(site, "python3", python)
    by_hand = shutil.copytree(file.parent, site.folder / "by-hand")
    for folder in ("tests/add", "tests/norm/softmax"):
        site.spawn(
            [sys.executable, "gen_data.py"], by_hand / folder, PYTHONPATH=by_hand / "tests/common"
        ).wait()

    def run():
        return counts(site.farm("run", file, "--json")), calls.read_text().count("gen_data.py")

    def stamps():
        return {path: path.stat().st_mtime_ns for path in output_of(file).glob("[!.]*/**/*")}

    assert run() == ({"built": 2}, 2)
    made = [contents(output_of(file) / f"golden-tests-{name}") for name in ("add", "norm-softmax")]
    assert made[0] | made[1] == contents(by_hand, "*.bin") and len(made[0]) == 4
    before = stamps()
    assert run() == ({"cached": 2}, 2)
    packages.write_text("numpy==2\n")
    assert run() == ({"built": 2}, 4)
    assert stamps() == before


def test_a_program_built_once_is_checked_on_every_device_host(site):
    need_two_cores()
    file = example(site, "device-checks")
    site.redis()
    devices = {host: f"{host}{os.getpid()}" for host in ("north", "south")}
    for host, device in devices.items():
        site.worker(host, "--devices", device, PATH=path_with(site, "npu-smi", "true"))
    site.worker("plain", PATH=path_with(site, "npu-smi", "false"))

    assert counts(site.farm("run", file, "--json")) == {"built": 5}
    assert os.access(output_of(file) / "build-probe/probe", os.X_OK)
    for threads in (1, 2):
        assert contents(output_of(file) / f"threads-{threads}") == {
            f"{host}/report.txt": REPORT.format(threads=threads, id=id).encode()
            for host, id in devices.items()
        }
    assert counts(site.farm("run", file, "--json", "--only", "threads-1")) == {"built": 2, "cached": 1}
