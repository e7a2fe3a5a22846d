"""The headers that a C++ file may ask for, whatever its conditions evaluate to."""

import codecs
import os
import re
from enum import Enum, auto
from typing import NamedTuple


class Form(Enum):
    QUOTED = auto()
    ANGLED = auto()
    NEXT = auto()
    COMPUTED = auto()


class Include(NamedTuple):
    form: Form
    name: str


_GAP = rb"(?:[ \t\f\v]|/\*[^*]*\*+(?:[^/*][^*]*\*+)*/)*"
_HEADER = rb'(?:"(?P<quoted>[^"\r\n]*)"|<(?P<angled>[^>\r\n]*)>|[A-Za-z_])'
_DIRECTIVE = re.compile(_GAP + rb"(?:include(?P<next>_next)?|import)\b" + _GAP + _HEADER)
_PROBE = re.compile(rb"__has_include(?P<next>_next)?" + _GAP + rb"\(" + _GAP + _HEADER)
_CONTINUATION = re.compile(rb"\\[ \t]*(?:\r\n?|\n)")


def find_includes(data: bytes) -> list[Include]:
    """Those of `#include` and `__has_include`. One inside a block comment is counted, which is harmless."""
    if b"\\" in data:
        data = _CONTINUATION.sub(b"", data)
    matches = []
    at = data.find(b"#")
    while at >= 0:
        if match := _DIRECTIVE.match(data, at + 1):
            before = _line_before(data, at)
            if not before or before.endswith(b"*/"):
                matches.append(match)
        at = data.find(b"#", at + 1)
    if b"__has_include" in data:
        probes = _PROBE.finditer(data)
        matches += [probe for probe in probes if not _line_before(data, probe.start()).endswith(b"define")]
    return list(dict.fromkeys(map(_include, matches)))


def _line_before(data: bytes, at: int) -> bytes:
    line = data[data.rfind(b"\n", 0, at) + 1 : at].rpartition(b"\r")[2]
    return line.removeprefix(codecs.BOM_UTF8).strip()


def _include(match: re.Match[bytes]) -> Include:
    name = match["quoted"] if match["angled"] is None else match["angled"]
    if name is None:
        return Include(Form.COMPUTED, "")
    form = Form.NEXT if match["next"] else Form.QUOTED if match["angled"] is None else Form.ANGLED
    return Include(form, os.fsdecode(name))
