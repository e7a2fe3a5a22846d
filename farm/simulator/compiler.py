"""A simulated asc_opc and bisheng: the real commands and file shapes, but objects that no device can run.

It runs alone, as `python -IS compiler.py PROGRAM ...`, so it imports only quick parts of the standard
library. It is one file because the simulated toolkit's id is the digest of that file.
Sources steer it with lines such as `// simulate: seconds=0.3`, `keys=4` and `deterministic`.
"""

import contextlib
import hashlib
import json
import os
import re
import shlex
import sys
import time
from collections.abc import Iterator

PATH_FLAGS = ("input_param", "output", "debug_dir")
CUSTOM_LIBRARY = "op_impl/ai_core/tbe/op_tiling/liboptiling.so"
ECHOED_KEYS = ["inputs", "outputs", "attrs"]
MODES = {"high_performance": 1, "high_precision": 2, "super_performance": 3}
DTYPES = {"float32": 0, "float16": 1, "int8": 2, "int32": 3, "uint8": 4, "int64": 9, "bfloat16": 27}
FORMATS = {"NCHW": 0, "NHWC": 1, "ND": 2, "NC1HWC0": 3, "FRACTAL_NZ": 29}
DIRECTIVE = re.compile(r"#[ \t]*(\w+)[ \t]*(.*)")


class CompileError(Exception):
    pass


def read_bytes(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def read(path: str) -> str:
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        return file.read()


def write(path: str, data: str | bytes) -> None:
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    with open(path, "wb") as file:
        file.write(os.fsencode(data))


def remove_files_in(folder: str) -> None:
    for name in os.listdir(folder):
        os.unlink(f"{folder}/{name}")


def digest(value: object) -> str:
    return hashlib.sha256(value if isinstance(value, bytes) else json.dumps(value).encode()).hexdigest()


def first_file(paths: list[str]) -> str | None:
    return next(filter(os.path.isfile, paths), None)


def values_after(flag: str, words: list[str]) -> list[str]:
    return [words[place + 1] for place, word in enumerate(words) if word == flag]


class Program:
    """The text of a source and of the headers that it includes in quotes, and its first `#error`."""

    def __init__(self, source: str, options: list[str]) -> None:
        self._search = [option.removeprefix("-I") for option in options if option.startswith("-I")]
        self._visited: set[tuple[int, int, bool]] = set()
        self.texts: list[str] = []
        self.error = ""
        for path in (source, *values_after("-include", options)):
            self._include(path, certain=True)
        self.hints = dict(re.findall(r"// simulate: (\w+)=?([\d.]*)", "\n".join(reversed(self.texts))))

    def compile(self) -> None:
        if self.error:
            raise CompileError(self.error)
        time.sleep(float(self.hints.get("seconds") or 0))

    def _include(self, path: str, certain: bool) -> None:
        # As for `#pragma once`, two links to one file are one header.
        status = os.stat(path)
        if (visit := (status.st_dev, status.st_ino, certain)) in self._visited:
            return
        self._visited.add(visit)
        self.texts.append(text := read(path))
        # Conditions are not evaluated, so an #error counts only outside all of them but include guards.
        guards = [certain]
        for match in DIRECTIVE.finditer(text):
            start = text.rfind("\n", 0, match.start()) + 1
            if text[start : match.start()].strip():
                continue
            word, rest = match[1], match[2].strip()
            if word.startswith("if"):
                guards.append(
                    word == "ifndef" and text[match.end() :].split(None, 2)[:2] == ["#define", rest]
                )
            elif word in ("else", "elif", "endif") and len(guards) > 1:
                guards[-1:] = [] if word == "endif" else [False]
            elif word == "error" and all(guards) and not self.error:
                line, column = text.count("\n", 0, start) + 1, match.start(1) - start + 1
                quote = f"{line:5} | {text[start : match.end()]}\n      | {'^':>{column}}"
                self.error = f"{path}:{line}:{column}: error: {rest}\n{quote}\n1 error generated."
            elif word == "include" and rest.startswith('"'):
                name = rest.split('"')[1]
                folders = (os.path.dirname(path), *self._search)
                if header := first_file([os.path.join(folder, name) for folder in folders]):
                    self._include(header, all(guards))


def compile_key(arguments: list[str]) -> None:
    """bisheng's work: `-c SOURCE -o OBJECT`, with `-I`, `-D` and `-include` options."""
    sources, objects = values_after("-c", arguments), values_after("-o", arguments)
    if not (sources and objects):
        raise CompileError("usage: bisheng -c SOURCE -o OBJECT [OPTION ...]")
    program = Program(sources[0], arguments)
    program.compile()
    defines = [word for word in arguments if word.startswith("-D")]
    # The first text is the generated source, which holds a path of this host.
    write(objects[0], f"{digest([defines, program.texts[1:]])}\n")


def write_kernel(folder: str, stem: str, binary: bytes, fields: dict[str, object]) -> None:
    """Writes an object, and the JSON that describes it with these further fields."""
    description = {"binFileName": stem, "binFileSuffix": ".o", "coreType": "VectorCore"}
    write(f"{folder}/{stem}.json", json.dumps(description | {"sha256": digest(binary)} | fields, indent=4))
    write(f"{folder}/{stem}.o", binary)


class Kernel:
    """asc_opc's work for one entry of a binary JSON."""

    def __init__(
        self, script: str, document: dict[str, object], entry: dict[str, object], flags: dict[str, str]
    ) -> None:
        self.op_type, self.entry, self.flags = str(document["op_type"]), entry, flags
        self.name, self.script = str(entry["bin_filename"]), os.path.realpath(script)
        settings = {key: document[key] for key in sorted(document) if key != "op_list" and key[:1] != "_"}
        self._request = digest([entry, settings, sorted(f for f in flags.items() if f[0] not in PATH_FLAGS)])
        self._scratch = os.path.abspath(f"{flags.get('debug_dir', '.')}/kernel_meta_{self.name}")
        self.main, self.options = self.find_source()
        self.program = Program(self.main, self.options)

    def find_source(self) -> tuple[str, list[str]]:
        """The main source that the script names, and bisheng's options for it."""
        text, home = read(self.script), os.path.dirname(self.script)
        names = dict(re.findall(r"""ascendc_src_(\w+) *= *["'](.*)["']""", text))
        file, ascendc = names.get("file", ""), f"{home}/../ascendc"
        folders = [f"{ascendc}/{names.get(key)}" for key in ("dir_ex", "dir")]
        places = [f"{folder}/{file}" for folder in (*folders, home)]
        places += [f"{folder}/{os.path.basename(folder)}.cpp" for folder in reversed(folders)]
        main = first_file([*places, f"{ascendc}/{file.removesuffix('.cpp')}/{file}"])
        if main is None:
            raise CompileError(f"fatal error: the source '{file}' of {self.script} was not found")
        search = [os.path.dirname(main), f"{ascendc}/common", *re.findall(r"""-I(/[^\s"']+)""", text)]
        return main, [f"-I{folder}" for folder in search]

    def find_library(self) -> str | None:
        if any("REGISTER_TILING_DEFAULT" in text for text in self.program.texts):
            return None
        custom = filter(None, os.environ.get("ASCEND_CUSTOM_OPP_PATH", "").split(":"))
        paths = [
            f"{root}/{CUSTOM_LIBRARY}" for root in (f"{os.path.dirname(self.script)}/../customize", *custom)
        ]
        if opp := os.environ.get("ASCEND_OPP_PATH"):
            folder = f"{opp}/op_impl/built-in/ai_core/tbe/op_tiling/lib/linux/{os.uname().machine}"
            paths.append(f"{folder}/liboptiling.so")
        return first_file(paths)

    def tiling_struct(self, library: str) -> str:
        """The simulator cannot run a library, so all of it stands for the operator's struct."""
        return digest(read_bytes(library))

    def key_count(self) -> int:
        return int(float(self.program.hints.get("keys") or 0))

    def compile(self) -> None:
        print(f"start simulated compile of operator {self.op_type}. kernel name is {self.name}", flush=True)
        keys, library = self._chosen_keys(), self.find_library()
        struct = self.tiling_struct(library) if library else ""
        if not keys:
            self.program.compile()
        with self._work_folder() as work:
            for stem, deterministic in self._variants().items():
                if keys:
                    code = self._link(self._compile_keys(keys, f"{work}/{stem}", struct))
                else:
                    code = f"{digest([self._request, self.program.texts, struct])}\n".encode()
                self.write_files(stem, code, deterministic)

    @contextlib.contextmanager
    def _work_folder(self) -> Iterator[str]:
        """The folder for generated files, which stays only if the flags ask for dumps."""
        work, lock = f"{self._scratch}/kernel_meta", f"{self._scratch}/kernel_meta.lock"
        os.makedirs(work, exist_ok=True)
        # Like the real lock, it outlasts a kill, and then fails every compile of this kernel in this folder.
        os.close(os.open(lock, os.O_CREAT | os.O_EXCL))
        try:
            # An earlier compile's dumps include its objects, which the linker must not find.
            remove_files_in(work)
            yield work
        finally:
            os.unlink(lock)
            if "dump_" in self.flags.get("op_debug_config", ""):
                write(f"{work}/{self.name}.i", "\n".join(["// SIMULATED dump", *self.program.texts]))
            else:
                remove_files_in(work)
                os.rmdir(work)
                os.rmdir(self._scratch)

    def _variants(self) -> dict[str, str]:
        """The name of each pair of files, and what its JSON says of being deterministic."""
        if "deterministic" in self.program.hints:
            return {f"{self.name}_deterministic": "true", self.name: "false"}
        return {self.name: "ignore"}

    def _chosen_keys(self) -> list[str]:
        """A source that declares no keys, as every real one, is built whatever `--tiling_key` says."""
        keys = [str(key) for key in range(self.key_count())]
        given = self.flags.get("tiling_key", ",".join(keys)).split(",")
        if keys and not set(given) & set(keys):
            # Projects look for these words on stdout.
            print("None of the given tiling keys are in the supported list.")
            sys.exit(1)
        return [key for key in keys if key in given]

    def _compile_keys(self, keys: list[str], stem: str, struct: str) -> list[str]:
        """Returns the objects that should now exist."""
        generated = stem if os.environ.get("BIN_FILENAME_HASHED") == "1" else f"{stem}_{os.getpid()}"
        write(source := f"{generated}_kernel.cpp", f'#include "{self.main}"\n')
        write(header := f"{generated}_tiling_data.h", f"tiling struct {struct}\n")
        bisheng = first_file([f"{folder}/bisheng" for folder in os.get_exec_path()]) or "bisheng"
        start = [*filter(None, [os.environ.get("ASCENDC_CCACHE_EXECUTABLE")]), bisheng, "-c", source]
        kernel = digest([self._request, os.path.basename(stem)])
        options = [*self.options, "-include", header, f"-DKERNEL={kernel}"]
        objects = {key: f"{stem}_{key}.o" for key in keys}
        commands = {
            key: shlex.join([*start, "-o", path, *options, f"-DTILING_KEY_VAR={key}UL"])
            for key, path in objects.items()
        }
        self.run_commands(commands, f"{stem}_{os.getpid()}.mk")
        return list(objects.values())

    def run_commands(self, commands: dict[str, str], makefile: str) -> None:
        """Has make run each key's command. As in the real compiler, make's status is ignored."""
        targets = {f"key_{os.getpid()}_{key}": line.replace("$", "$$") for key, line in commands.items()}
        rules = "".join(f"{target}:\n\t{line}\n" for target, line in targets.items())
        write(makefile, f"ALL: {' '.join(targets)}\n\n{rules}")
        count = os.environ.get("TILINGKEY_PARALLEL_JOB") or str(os.cpu_count() or 1)
        jobs = [] if os.environ.get("TILINGKEY_PAR_COMPILE") == "1" else ["-j", count]
        os.system(f"{shlex.join(['make', '-f', makefile, *jobs])} > /dev/null")

    def _link(self, objects: list[str]) -> bytes:
        for path in objects:
            if not os.path.isfile(path):
                raise CompileError(f"ld.lld: error: cannot open {path}")
        return b"".join(map(read_bytes, objects))

    def write_files(self, stem: str, code: bytes, deterministic: str) -> None:
        binary = f"SIMULATED kernel object, which no device can run\n{stem}\n".encode() + code
        fields = {
            "simulated": True,
            "blockDim": -1,
            "kernelName": self.name,
            "kernelList": [{"kernelName": f"{self.name}_0"}],
            "supportInfo": self._support_info(deterministic),
        }
        write_kernel(self.flags.get("output", "."), stem, binary, fields)

    def _support_info(self, deterministic: str) -> dict[str, object]:
        modes = self.flags.get("impl_mode", "").split(",")
        own_key = self.entry.get("simplified_key")
        body = own_key or "/".join(map(tensor_key, self._tensors()))
        levels = {"true": [1], "false": [0], "ignore": [0, 1]}[deterministic]
        codes = dict.fromkeys(MODES.get(mode, 0) for mode in modes)
        echoed = {key: self.entry[key] for key in ECHOED_KEYS if key in self.entry}
        debug = self.flags.get("op_debug_config")
        return {
            "simulated": True,
            "implMode": ",".join(mode for mode in modes if mode != "optional"),
            "int64Mode": False,
            "simplifiedKeyMode": 2 if own_key else int(self.flags.get("simplified_key_mode", 0)),
            "simplifiedKey": [f"{self.op_type}/d={d},p={p}/{body}" for d in levels for p in codes],
            "staticKey": ",".join(digest([mode, echoed]) for mode in modes),
            **echoed,
            "opMode": self.flags.get("op_mode", ""),
            "deterministic": deterministic,
            **({"op_debug_config": debug} if debug else {}),
        }

    def _tensors(self) -> list[object]:
        sides = (self.entry.get("inputs"), self.entry.get("outputs"))
        return [tensor for side in sides if isinstance(side, list) for tensor in side]


def tensor_key(tensor: object) -> str:
    if isinstance(tensor, list) and tensor:
        return tensor_key(tensor[0])
    if not isinstance(tensor, dict):
        return ","
    dtype, layout = str(tensor.get("dtype")), str(tensor.get("format"))
    return f"{DTYPES.get(dtype, dtype)},{FORMATS.get(layout, layout)}"


def compile_kernels(arguments: list[str], kind: type[Kernel] = Kernel) -> None:
    """asc_opc's work. Like the real one, it exits 0 if it only shows its usage."""
    print("SIMULATED asc_opc: what it writes cannot run on a device.", flush=True)
    flags = dict(word.removeprefix("--").partition("=")[::2] for word in arguments[1:])
    usage = "usage: asc_opc SCRIPT --input_param=FILE [--output=FOLDER] [--FLAG=VALUE ...]"
    if arguments in ([], ["--help"]):
        print(usage)
        return
    if "input_param" not in flags:
        raise CompileError(usage)
    document = json.loads(read(flags["input_param"]))
    for entry in document["op_list"]:
        kind(arguments[0], document, entry, flags).compile()


def main(program: str, arguments: list[str], kind: type[Kernel] = Kernel) -> int:
    try:
        if program == "bisheng":
            compile_key(arguments)
        else:
            compile_kernels(arguments, kind)
    except (CompileError, OSError) as error:
        print(error, file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2:]))
