"""What the farm takes for granted about the compiler, each tested against the trial compile."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from farm.cann.compiler.log import read_log
from farm.cann.names import DETERMINISTIC, OUTPUT_FOLDER, WORK_FOLDER
from farm.doctor.findings import CheckResult, ok, problem, warning
from farm.doctor.trial_report import TrialReport
from farm.errors import Exit
from farm.journal import StepRecord
from farm.settings import KeyMode
from farm.system.text import counted
from workers.execute.sandbox import FIXED_SANDBOX

REPORT_IT = (
    "If the tree's own scripts build this kernel, the farm is wrong: send its maintainers this report."
)


def check_run(seen: TrialReport) -> Iterator[CheckResult]:
    """What can be told of any compile, whether or not the worker accepted it."""
    if seen.exit_status is None:
        return
    yield _expect("exit", seen.exit_status == 0, "asc_opc exits 0", f"it exited {seen.exit_status}")
    if line := read_log(seen.log).unloadable:
        fix = f"Give {seen.worker} the libraries that the log names, or build the tree on a host like it."
        yield problem("compile.library-loads", line, fix)
    else:
        yield ok("compile.library-loads", "the log reports no tiling library that failed to load")
    pair, variant = (
        {f"{OUTPUT_FOLDER}/{seen.kernel}{kind}{suffix}" for suffix in (".json", ".o")}
        for kind in ("", DETERMINISTIC)
    )
    missing = sorted(pair - seen.made.keys())
    claim = "it writes an object and a JSON named after the kernel"
    yield _expect("files", not missing, claim, f"there is no {' and no '.join(missing)}")
    if not missing:
        yield from _kernel_json(seen)
        yield _strays(seen, pair | variant)


def check_outputs(
    seen: TrialReport, outputs: Mapping[str, bytes], *, opened: bool | None, needs_library: bool
) -> Iterator[CheckResult]:
    """`opened` is None if the worker cannot tell."""
    yield _library(opened=opened, needed=needs_library)
    if seen.sandbox == FIXED_SANDBOX:
        yield ok("compile.paths", f"the sandbox is {FIXED_SANDBOX}, as on every host that isolates compiles")
    elif holding := [path for path, data in outputs.items() if seen.sandbox.encode() in data]:
        yield warning(
            "compile.paths",
            f"the sandbox's path is in {', '.join(holding)}, so its bytes differ between compiles",
            "The kernel is correct. For equal bytes, let the worker isolate its compiles.",
        )
    else:
        yield ok("compile.paths", "the sandbox's path is in neither the object nor the JSON")


def check_keys(
    seen: TrialReport,
    serial: Mapping[str, bytes],
    mode: KeyMode,
    record: StepRecord,
    outputs: Mapping[str, bytes] | None,
) -> CheckResult:
    """Compares the serial compile with one in the mode that builds use. `outputs` is None if that failed."""
    check, way = "compile.tiling-keys", f'with tiling_keys = "{mode}"'
    safer = "host" if mode == "farm" else "serial"
    fix = f'Set tiling_keys = "{safer}", run this again, and send the maintainers this report.'
    if outputs is None:
        return problem(
            check, f"the kernel builds serially, but not {way}: {record.message}", fix, Exit.FAILED
        )
    if differing := sorted(path for path in {*serial, *outputs} if serial.get(path) != outputs.get(path)):
        text = f"{way}, {', '.join(differing)} came out differently than in a serial compile"
        if seen.sandbox != FIXED_SANDBOX and any(seen.sandbox.encode() in data for data in serial.values()):
            cause = "The sandbox's path in the object may be the only cause. Try another operator with --ops."
            return warning(check, text, f"{cause} If in doubt: {fix}")
        return problem(check, text, fix, Exit.FAILED)
    if mode == "farm" and not record.tiling_keys:
        text = "the bytes are right, but farm found no tiling keys that it could spread or cache"
        return warning(
            check,
            text,
            "If asc_opc called make, the kernel's log says why farm left that call to the real make.",
        )
    if record.tiling_keys and (path := record.tiling_keys.outside_path):
        text = f"the bytes are right, but keys cannot go to other workers, since their commands name {path}"
        return warning(
            check,
            text,
            "Move that into the tree or the toolkit. If it is in the toolkit, make PATH and ASCEND_HOME_PATH "
            "reach that by the same path.",
        )
    keys = f" ({counted(record.tiling_keys.total, 'tiling key')})" if record.tiling_keys else ""
    return ok(check, f"{way}, the kernel has the bytes of a serial compile{keys}")


def _expect(name: str, holds: bool, claim: str, otherwise: str) -> CheckResult:
    if holds:
        return ok(f"compile.{name}", claim)
    return problem(f"compile.{name}", f"expected that {claim}, but {otherwise}", "", Exit.FAILED)


def _kernel_json(seen: TrialReport) -> Iterator[CheckResult]:
    described = _parsed(seen.kernel_json)
    yield _expect("json", isinstance(described, dict), "the JSON is an object", "it is not")
    if not isinstance(described, dict):
        return
    has_info = isinstance(described.get("supportInfo"), dict)
    yield _expect("support-info", has_info, "the JSON has supportInfo", f"it has {', '.join(described)}")
    name, digest = described.get("binFileName"), described.get("sha256")
    yield _expect("name", name == seen.kernel, "its binFileName is the kernel's name", f"it is {name!r}")
    found = f"it is {digest!r}, and the object's is {seen.object_sha256}"
    yield _expect("sha256", digest == seen.object_sha256, "its sha256 is the object's", found)


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _strays(seen: TrialReport, expected: set[str]) -> CheckResult:
    others = seen.made.keys() - expected
    strays = [path for path in others if not path.startswith(f"{WORK_FOLDER}/") and "__pycache__" not in path]
    if strays:
        text = f"it also wrote {', '.join(sorted(strays))}, which a build would not publish"
        return warning(
            "compile.other-files", text, "If a package needs them, send the maintainers this report."
        )
    return ok("compile.other-files", "it leaves no other output, and no input changes size")


def _library(*, opened: bool | None, needed: bool) -> CheckResult:
    check = "compile.library-used"
    if opened is None:
        text = "the worker cannot see whether the tiling library is opened"
        return warning(check, text, "Run `farm doctor` on that host, and fix its scratch.inotify.")
    if opened:
        return ok(check, "the tree's tiling library was seen opened")
    fix = "Name with --ops an operator whose tiling struct is defined in op_host."
    if not needed:
        text = "the tiling library was not opened, as this kernel registers its own struct, so it is untested"
        return warning(check, text, fix)
    return warning(
        check,
        "the tree's tiling library was not opened, though this kernel's sources register no tiling struct",
        f"{fix} If that does not open it either, the compiler is using the toolkit's installed library: "
        "trust no build, and send the maintainers this report.",
    )
