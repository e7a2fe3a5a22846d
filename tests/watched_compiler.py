"""The programs of a test's toolkit: the simulator, with a log of its calls and the faults that a test plans.

It runs as `python -IS watched_compiler.py PROGRAM LAUNCHER SETTINGS ...`. `tests/toolkit.py` installs it,
and explains the settings and the faults.
"""

import json
import os
import re
import shlex
import signal
import sys
import time

sys.path.append(os.path.dirname(os.path.dirname(__file__)))
from farm.simulator import compiler

PROGRAM, LAUNCHER, SETTINGS, *ARGUMENTS = sys.argv[1:]
SETTINGS = json.loads(SETTINGS)
HOME = os.path.dirname(os.path.dirname(os.path.realpath(LAUNCHER)))
FOLDER = SETTINGS["folder"]
CONTROL = json.loads(compiler.read(f"{FOLDER}/control.json"))
# The checker's own compiles are neither logged nor disturbed.
IS_WATCHED = "UNWATCHED" not in os.environ
# A compile's TMPDIR lies in a folder that is named after its worker, or is mounted from there.
PLACES = os.environ.get("TMPDIR", "") + compiler.read("/proc/self/mountinfo")
WORKER = "".join(re.findall(r"([^/]*)\.runs/", PLACES)[:1])


def note(event, kernel, **facts):
    if IS_WATCHED:
        with open(f"{FOLDER}/calls.jsonl", "a") as log:
            start = compiler.read("/proc/self/stat").split()[21]
            process = f"{os.readlink('/proc/self/ns/pid')}/{os.getpid()}/{start}"
            facts |= {"process": process, "worker": WORKER, "time": time.monotonic()}
            log.write(json.dumps({"event": event, "kernel": kernel, **facts}) + "\n")


def rules_for(kernel):
    return [rule for rule in CONTROL["faults"] if re.search(rule["match"], kernel)]


def is_due(rule, kernel, key):
    """Counts this attempt against the rule's `times`."""
    for attempt in range(rule.get("times", 0)):
        try:
            os.makedirs(f"{FOLDER}/spent/{kernel}-{key}-{rule['do']}-{attempt}")
            return True
        except FileExistsError:
            continue
    return "times" not in rule


def strike(kernel, key, seconds):
    """Carries out the fault of a kernel, or of one of its keys. Returns its name if the compile goes on."""
    if not IS_WATCHED:
        return None
    rules = (
        rule for rule in rules_for(kernel) if rule.get("key") == key and not rule.keys() & {"keys", "trial"}
    )
    fault = next((rule for rule in rules if is_due(rule, kernel, key)), {})
    held = b"x" * (fault.get("mb", 0) << 20)
    time.sleep(fault.get("seconds", seconds))
    del held
    if "say" in fault:
        print(fault["say"], file=sys.stderr, flush=True)
    if key is not None and fault.get("do") != "hang":
        note("key ending", kernel, key=key, do=fault.get("do"))
    match fault.get("do"):
        case "fail":
            print("planted.h:1:1: error: use of undeclared identifier 'planted'", file=sys.stderr)
            sys.exit(fault.get("status", 1))
        case "silent":
            sys.exit(0)
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "hang":
            if os.fork() == 0:
                note("child", kernel)
            time.sleep(3600)
    return fault.get("do")


class WatchedKernel(compiler.Kernel):
    def find_source(self):
        """Runs the script, as the real compiler does. That of a made-up project names its source."""
        names = {"__file__": self.script}
        exec(compiler.read(self.script), names)
        main, options = names[self.flags["main_func"]]() or super().find_source()
        # As in a real command, a path leads into the toolkit, and the object depends on the release.
        release = ["-include", f"{HOME}/compiler/version.info"]
        for header in filter(None, [SETTINGS.get("forced_header")]):
            release += ["-include", os.path.join(HOME, header)]
        return os.path.abspath(main), [
            *options,
            *release,
            *SETTINGS.get("options", ()),
            f"-DNAME={self.name}",
        ]

    def key_count(self):
        counts = [rule["keys"] for rule in rules_for(self.name) if "keys" in rule]
        return counts[0] if counts else super().key_count()

    def compile(self):
        note("start", self.name, chip=self.flags["soc_version"], script=compiler.read(self.script))
        self.fault = strike(self.name, None, 0 if self.key_count() else CONTROL["seconds"])
        super().compile()

    def tiling_struct(self, library):
        if self.fault == "unloadable":
            where = f", when load tiling so {library}" if PROGRAM == "asc_opc" else ""
            print(f"[ERROR] An OSError occurred: invalid ELF header{where}", flush=True)
            return ""
        if SETTINGS.get("whole_library"):
            return super().tiling_struct(library)
        return str(re.findall(rf"CLASS\({self.op_type},.*".encode(), compiler.read_bytes(library)))

    def run_commands(self, commands, makefile):
        # Unless it is told to, the opc of CANN 8 calls no make.
        if any(rule.get("trial") for rule in rules_for(self.name)):
            self._learn_type(shlex.split(next(iter(commands.values()))))
        if PROGRAM == "opc" and os.environ.get("TILINGKEY_PAR_COMPILE") != "1":
            os.system("\n".join(commands.values()))
        else:
            super().run_commands(commands, makefile)

    def _learn_type(self, command):
        """As for a source that declares no kernel type: two direct calls, whose output is dropped."""
        import subprocess

        for core in ("cube", "vec"):
            subprocess.run([*command, f"-DTRIAL={core}"], capture_output=True, check=False)
            if not os.path.isfile(made := command[command.index("-o") + 1]):
                raise compiler.CompileError("a trial compile has left no object")
            os.remove(made)

    def _link(self, objects):
        code = b"".join(
            super(WatchedKernel, self)._link([path]).partition(b"PADDING\n")[0] for path in objects
        )
        if b"DAMAGED" in code:
            raise compiler.CompileError("ld.lld: error: an object is damaged")
        return code

    def write_files(self, stem, code, deterministic):
        made_by = f"{PROGRAM} {compiler.read(f'{HOME}/compiler/version.info')}".encode()
        chance = os.urandom(8) if self.fault == "vary" else b""
        path = self.main.encode() if self.fault == "assert" else b""
        super().write_files(stem, made_by + code + chance + path, deterministic)
        if self.fault == "truncate":
            os.truncate(f"{self.flags['output']}/{stem}.o", 20)


if PROGRAM == "bisheng" and "-M" in ARGUMENTS:
    # farm asks which headers an empty kernel reads.
    reported = SETTINGS.get("reports_headers")
    sys.exit(
        reported and os.execvp(reported[0], [*reported, *(w for w in ARGUMENTS if not w.startswith("--cce"))])
    )
if PROGRAM == "bisheng":
    defines = dict(word[2:].partition("=")[::2] for word in ARGUMENTS if word.startswith("-D"))
    number = int(defines["TILING_KEY_VAR"].removesuffix("UL"))
    note("key", defines["NAME"], key=number)
    strike(defines["NAME"], number, CONTROL["seconds"])
    if preprocessor := SETTINGS.get("preprocessor"):
        os.execvp(preprocessor[0], [*preprocessor, *ARGUMENTS])
sys.exit(compiler.main(PROGRAM, ARGUMENTS, WatchedKernel))
