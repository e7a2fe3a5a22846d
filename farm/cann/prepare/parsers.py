"""What farm reads in a repository's sources before anything is generated. Each errs towards finding more."""

import json
import re
from collections.abc import Iterable

from farm.cann.inputs.includes import Form, find_includes

# Stands for a name that a macro or a variable gives.
ANY = "*"
# Starts an include's name if the folder of the including file has no precedence.
ANGLED = "<"

_COMMENT = re.compile(rb'//[^\n]*|/\*.*?\*/|("(?:[^"\\\n]|\\.)*")', re.DOTALL)
_TYPE = re.compile(rb"\bOP_ADD\s*\(\s*(\w+)")
_SOC = re.compile(rb'AddConfig\s*\(\s*(?:"(\w+)")?')
_REGISTRATION = re.compile(rb"(?:REGISTER_TILING_DATA_CLASS|IMPL_OP_OPTILING)\s*\(\s*([^,)]*)")
_STRUCT = re.compile(rb"BEGIN_TILING_DATA_DEF\w*\s*\(\s*(\w+)")
# An underscore ends a word, since a struct for one tiling key is registered as Add_1000.
_WORD = re.compile(rb"\b[A-Z][A-Za-z0-9]*")
_CMAKE_COMMENT = re.compile(rb"#.*")
_CMAKE_WORD = re.compile(rb"[\w.]+")
_FORCED_INCLUDE = re.compile(rb'-include[\s"=]*(?:[^\s")]*/)?([\w.]+)')
# Up to the next keyword.
_DEPENDENCIES = re.compile(rb"\bDEPENDENCIES\b(.*?)(?:\)|\s[A-Z_]{3,}\s)", re.DOTALL)
_DYNAMIC_SHAPE = re.compile(r'"shape": \[[^\]]*-')


def included_names(data: bytes) -> list[str]:
    marks = {Form.QUOTED: "", Form.ANGLED: ANGLED, Form.ANYWHERE: ANGLED}
    return [ANY if one.form is Form.COMPUTED else marks[one.form] + one.name for one in find_includes(data)]


def defined_types(data: bytes) -> list[str]:
    return _texts(_TYPE.findall(_code(data)))


def defined_socs(data: bytes) -> list[str]:
    return _texts(soc.lower() or ANY.encode() for soc in _SOC.findall(data))


def registered_names(data: bytes) -> list[str]:
    """What host code gives a tiling struct or a tiling function to, as it is written."""
    return _texts(b"".join(name.split()) for name in _REGISTRATION.findall(data))


def tiling_structs(data: bytes) -> list[str]:
    return _texts(_STRUCT.findall(data))


def capitalised_words(data: bytes) -> list[str]:
    return _texts(_WORD.findall(_code(data)))


def cmake_words(data: bytes) -> list[str]:
    return _texts(_CMAKE_WORD.findall(_CMAKE_COMMENT.sub(b"", data)))


def forced_includes(data: bytes) -> list[str]:
    """The last parts of the paths that a cmake file gives the compiler with -include."""
    return _texts(_FORCED_INCLUDE.findall(_CMAKE_COMMENT.sub(b"", data)))


def declared_dependencies(data: bytes) -> list[str]:
    """If a variable gives them, every word of the cmake file may be one."""
    lists = b" ".join(_DEPENDENCIES.findall(_CMAKE_COMMENT.sub(b"", data)))
    return cmake_words(data if b"${" in lists else lists)


def static_kernels(data: bytes) -> list[str]:
    """The places in a binary JSON of the entries that have no dynamic shape."""
    try:
        entries = enumerate(map(json.dumps, json.loads(data)["op_list"]))
        return [str(number) for number, entry in entries if not _DYNAMIC_SHAPE.search(entry)]
    except (ValueError, TypeError, KeyError, RecursionError):
        return []


def _code(data: bytes) -> bytes:
    return _COMMENT.sub(lambda found: found[1] or b" ", data)


def _texts(words: Iterable[bytes]) -> list[str]:
    return sorted({word.decode(errors="replace") for word in words})
