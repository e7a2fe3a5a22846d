"""A simulated asc_opc: the real command line and file shapes, but objects that no device can run.

It runs alone, as `python -IS compiler.py`, so it imports only quick parts of the standard library.
Sources steer it with the lines `// simulate: seconds=0.3` and `// simulate: deterministic`.
"""

import hashlib
import json
import os
import re
import sys
import time

PATH_FLAGS = ("input_param", "output", "debug_dir")
ECHOED_KEYS = ["inputs", "outputs", "attrs"]
MODES = {"high_performance": 1, "high_precision": 2, "super_performance": 3}
DTYPES = {"float32": 0, "float16": 1, "int8": 2, "int32": 3, "uint8": 4, "int64": 9, "bfloat16": 27}
FORMATS = {"NCHW": 0, "NHWC": 1, "ND": 2, "NC1HWC0": 3, "FRACTAL_NZ": 29}
DIRECTIVE = re.compile(r"#[ \t]*(\w+)[ \t]*(.*)")


class CompileError(Exception):
    pass


def read(path: str) -> str:
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        return file.read()


def digest(value: object) -> str:
    return hashlib.sha256(value if isinstance(value, bytes) else json.dumps(value).encode()).hexdigest()


def first_file(paths: list[str]) -> str | None:
    return next(filter(os.path.isfile, paths), None)


class Program:
    """The text of an operator's main source and of the headers that it includes in quotes."""

    def __init__(self, script: str) -> None:
        text, home = read(script), os.path.dirname(os.path.realpath(script))
        names = dict(re.findall(r"""ascendc_src_(\w+) *= *["'](.*)["']""", text))
        file, ascendc = names.get("file", ""), f"{home}/../ascendc"
        folders = [f"{ascendc}/{names.get(key)}" for key in ("dir_ex", "dir")]
        places = [f"{folder}/{file}" for folder in (*folders, home)]
        places += [f"{folder}/{os.path.basename(folder)}.cpp" for folder in reversed(folders)]
        main = first_file([*places, f"{ascendc}/{file.removesuffix('.cpp')}/{file}"])
        if main is None:
            raise CompileError(f"fatal error: the source '{file}' of {script} was not found")
        self._search = [os.path.dirname(main), f"{ascendc}/common", *re.findall(r"""-I(/[^\s"']+)""", text)]
        self._visited: set[tuple[str, bool]] = set()
        self.texts: list[str] = []
        self._include(main, certain=True)
        self.hints = dict(re.findall(r"// simulate: (\w+)=?([\d.]*)", "\n".join(reversed(self.texts))))

    def _include(self, path: str, certain: bool) -> None:
        if (os.path.realpath(path), certain) in self._visited:
            return
        self._visited.add((os.path.realpath(path), certain))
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
            elif word == "error" and all(guards):
                line, column = text.count("\n", 0, start) + 1, match.start(1) - start + 1
                quote = f"{line:5} | {text[start : match.end()]}\n      | {'^':>{column}}"
                raise CompileError(f"{path}:{line}:{column}: error: {rest}\n{quote}\n1 error generated.")
            elif word == "include" and rest.startswith('"'):
                name = rest.split('"')[1]
                if header := first_file([f"{f}/{name}" for f in (os.path.dirname(path), *self._search)]):
                    self._include(header, all(guards))


def tiling_digest(program: Program) -> str | None:
    if any("REGISTER_TILING_DEFAULT" in text for text in program.texts):
        return None
    custom = filter(None, os.environ.get("ASCEND_CUSTOM_OPP_PATH", "").split(":"))
    folders = [f"{root}/op_impl/ai_core/tbe/op_tiling" for root in custom]
    if opp := os.environ.get("ASCEND_OPP_PATH"):
        folders.append(f"{opp}/op_impl/built-in/ai_core/tbe/op_tiling/lib/linux/{os.uname().machine}")
    if library := first_file([f"{folder}/liboptiling.so" for folder in folders]):
        with open(library, "rb") as file:
            return digest(file.read())
    return None


class Kernel:
    def __init__(self, op_type: str, entry: dict[str, object], flags: dict[str, str]) -> None:
        self.op_type, self.entry, self.flags = op_type, entry, flags
        self.name = str(entry["bin_filename"])

    def compile(self, program: Program, settings: dict[str, object]) -> None:
        print(f"start simulated compile of operator {self.op_type}. kernel name is {self.name}", flush=True)
        flags = {flag: value for flag, value in sorted(self.flags.items()) if flag not in PATH_FLAGS}
        inputs = digest([self.entry, settings, flags, program.texts, tiling_digest(program)])
        time.sleep(float(program.hints.get("seconds") or 0))
        if "deterministic" in program.hints:
            self._write(f"{self.name}_deterministic", inputs, "true")
        self._write(self.name, inputs, "false" if "deterministic" in program.hints else "ignore")
        if "dump_" in self.flags.get("op_debug_config", ""):
            scratch = f"{self.flags.get('debug_dir', '.')}/kernel_meta_{self.name}/kernel_meta"
            os.makedirs(scratch, exist_ok=True)
            with open(f"{scratch}/{self.name}.i", "w", encoding="utf-8") as file:
                file.write("\n".join(["// SIMULATED dump", *program.texts]))

    def _write(self, stem: str, inputs: str, deterministic: str) -> None:
        binary = f"SIMULATED kernel object, which no device can run\n{stem}\n{inputs}\n".encode()
        description = {
            "simulated": True,
            "binFileName": stem,
            "binFileSuffix": ".o",
            "blockDim": -1,
            "coreType": "VectorCore",
            "kernelName": self.name,
            "sha256": digest(binary),
            "kernelList": [{"kernelName": f"{self.name}_0"}],
            "supportInfo": self._support_info(deterministic),
        }
        output = self.flags.get("output", ".")
        os.makedirs(output, exist_ok=True)
        for suffix, data in (("json", json.dumps(description, indent=4).encode()), ("o", binary)):
            with open(f"{output}/{stem}.{suffix}", "wb") as file:
                file.write(data)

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


def main(arguments: list[str]) -> int:
    print("SIMULATED asc_opc: what it writes cannot run on a device.", flush=True)
    flags = dict(word.removeprefix("--").partition("=")[::2] for word in arguments[1:])
    if "input_param" not in flags:
        print(
            "usage: asc_opc SCRIPT --input_param=FILE [--output=FOLDER] [--FLAG=VALUE ...]", file=sys.stderr
        )
        return 1
    try:
        document = json.loads(read(flags["input_param"]))
        settings = {key: document[key] for key in sorted(document) if key != "op_list" and key[:1] != "_"}
        program = Program(arguments[0])
        for entry in document["op_list"]:
            Kernel(document["op_type"], entry, flags).compile(program, settings)
    except (CompileError, OSError) as error:
        print(error, file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
