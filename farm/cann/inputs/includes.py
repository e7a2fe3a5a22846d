"""The files that C++ may ask its preprocessor or assembler for, whatever its conditions evaluate to."""

import os
import re
from collections.abc import Iterator, Set
from enum import Enum, auto
from typing import NamedTuple


class Form(Enum):
    # Looked for beside the including file, and only then in the search folders.
    QUOTED = auto()
    ANGLED = auto()
    # Looked for in both, whichever has it.
    ANYWHERE = auto()
    # The name comes from a macro.
    COMPUTED = auto()


class Include(NamedTuple):
    form: Form
    name: str


# clang also takes NUL, a byte order mark and Unicode's spaces for white space.
_SPACE = b" \t\f\v\0" + bytes(range(0x80, 0x100))
# A comment's length is bounded, or a file full of unclosed ones would take minutes.
_IN_COMMENT = rb"(?:[^*]|\*(?!/))"
_GAP = rb"(?:[ \t\f\v\0\x80-\xff]|/\*" + _IN_COMMENT + rb"{0,200}\*/)*"
_LONG_COMMENT = rb"(?=/\*" + _IN_COMMENT + rb"{201})"
_NAME = rb'(?:"(?P<quoted>[^"\r\n]*)(?<!\\)"|<(?P<angled>[^>\r\n]*)>)'
_WORDS = rb"(?:include(?P<next>_next)?|import|embed|__include_macros|pragma" + _GAP + rb"include_alias)\b"
# It only looks ahead, so that a directive in a comment cannot swallow a real one.
_DIRECTIVE = re.compile(b"#(?=" + _GAP + b"(?:" + _WORDS + _GAP + _NAME + b"?|" + _LONG_COMMENT + b"))")
_HEADER_UNIT = re.compile(rb"import(?P<next>)" + _GAP + _NAME)
# A bare `__has_` is the start of a pasted token.
_PROBE = re.compile(
    rb"__has(?:_(?:include(?P<next>_next)?|embed)?)?\b(?=" + _GAP + rb"(?P<call>\(" + _GAP + _NAME + rb"?)?)"
)
_ONLY_NAMED = re.compile(rb"\b(?:define|defined|ifn?def|elifn?def|undef)[\s(]*$")
# In a macro's body or argument, or after a comment that hides the start of the line.
_WITHIN_MACRO = re.compile(rb"\bdefine\b|\b(?!defined\b|if\b|elif\b)\w+\s*\([^()]*$|\*/")
_DEPENDENCY = re.compile(rb"(?:GCC|clang)(?P<next>)" + _GAP + rb"dependency\b" + _GAP + _NAME + b"?")
# Not `x.include` or `{.include = 1}`, which are C++, but `\n.include` within a string.
_ASSEMBLER = re.compile(
    rb"""\.(?i:incbin|include)\b(?:(?<![\w)\]]\.include)|(?<=\\[nrt]\.include))(?![ \t]*[={])"""
    rb"""(?:[ \t]|\\t)*(?:\\"(?P<escaped>[^"\\\r\n]+)\\"|"(?P<plain>[\w-]*[./][^"\\\s()]*)")?"""
)
_CONTINUATION = re.compile(rb"\\[ \t\f\v]*(?:\r\n?|\n\r?)")
_ADJACENT_STRINGS = re.compile(rb'(?<!\\)"(?:\s|//[^\n"]*\n|/\*[^*"]{0,200}\*/)*"')
_NUMERIC_ESCAPE = re.compile(rb"\\x([0-9a-fA-F]{1,2})|\\([0-3]?[0-7]{1,2})")
_COMMENT_OR_STRING = re.compile(rb'//[^\r\n]*|/\*.*?(?:\*/|\Z)|("(?:[^"\\\r\n]|\\.)*")', re.DOTALL)
_STRING = re.compile(rb'"([^"\\\r\n]+)\\?"')
_WORD = re.compile(rb"""[^\s"'<>(),=\\]+""")
_DEFINED_NAME = re.compile(
    rb"""define[ \t]+\w+[ \t]+["<]?([\w.-][\w./-]*\.[A-Za-z]\w*)[">]?[ \t]*(?:$|[/\r])""", re.M
)
_IDENTIFIER = re.compile(rb"\w+")
_DEFINITION = re.compile(rb"#[ \t]*define[ \t]+(\w+)([^\r\n]*)")
_NAMED_CALL = re.compile(rb'\w+\s*\(\s*["<]')
_PROBES = (b"__has_include", b"__has_include_next", b"__has_embed")
PROBE_NAMES = frozenset(map(bytes.decode, _PROBES))
MAX_SINGLE_LETTERS = 3
_PROBE_START = re.compile(rb"_(?<!\w_)(?:_(?:h(?:as?(?:_\w*)?)?)?)?(?!\w)")
# A word that a macro could paste to another: an argument, an operand of ##, or the end of a definition.
_PASTABLE = re.compile(
    rb"(?:[(,]|##|define[ \t]+\w+[ \t])\s*(\w+)(?=[ \t]*(?:[,)\r\n]|##|$))|\b(\w+)[ \t]*(?=##)"
)
# How much of a line before a match is looked at.
_LINE_BYTES = 1000


def find_includes(data: bytes) -> list[Include]:
    """One inside a block comment is counted, which is harmless."""
    readings = [_spliced(data)]
    if b"??" in data:
        # Whether trigraphs count depends on a flag, so both readings do.
        readings.append(_spliced(data.replace(b"??=", b"#").replace(b"??/", b"\\")))
    readings += [text.replace(b"%:", b"#") for text in readings if b"%:" in text]
    return list(dict.fromkeys(include for text in readings for include in _includes(text)))


def possible_names(data: bytes) -> set[Include]:
    """All in a text that a macro could make the name of a file. A bare word may hold further macros."""
    code = _COMMENT_OR_STRING.sub(lambda found: found[1] or b" ", _spliced(data))
    strings = {
        word for pattern in (_STRING, _WORD) for word in pattern.findall(_ADJACENT_STRINGS.sub(b"", code))
    }
    bare = set(_WORD.findall(_COMMENT_OR_STRING.sub(b" ", code)))
    forms = dict.fromkeys(strings, Form.ANYWHERE) | dict.fromkeys(bare, Form.COMPUTED)
    return {Include(form, os.fsdecode(word)) for word, form in forms.items() if b"/" in word or b"." in word}


def defined_names(data: bytes) -> list[Include]:
    """The names of files that its macros stand for."""
    return [Include(Form.ANYWHERE, os.fsdecode(name)) for name in _DEFINED_NAME.findall(_spliced(data))]


def identifiers(data: bytes) -> set[str]:
    return set(map(bytes.decode, _IDENTIFIER.findall(_spliced(data))))


def macros_that_use(names: Set[str], data: bytes) -> set[str]:
    """Those that it defines with one of these names, unless they give that the name of a file themselves."""
    definitions = _DEFINITION.findall(_spliced(data))
    return {name.decode() for name, body in definitions if names & identifiers(_NAMED_CALL.sub(b"", body))}


def may_start_a_probe(data: bytes) -> bool:
    """A quick test for whether `probe_pieces` may hold the first piece."""
    return bool(_PROBE_START.search(_spliced(data)))


def probe_pieces(data: bytes) -> set[bytes]:
    """Its words of which macros could paste `__has_include` together."""
    words = {one or other for one, other in _PASTABLE.findall(_COMMENT_OR_STRING.sub(b" ", _spliced(data)))}
    return {word for word in words - set(_PROBES) if any(word in probe for probe in _PROBES)}


def spell_a_probe(pieces: Set[bytes]) -> bool:
    """A large kernel has a variable for almost every letter, so only a few pieces may be one letter."""

    def spell(rest: bytes, letters: int) -> bool:
        fitting = (
            (rest[len(one) :], one.isalpha() and len(one) == 1) for one in pieces if rest.startswith(one)
        )
        return letters >= 0 and (not rest or any(spell(left, letters - used) for left, used in fitting))

    return any(spell(probe, MAX_SINGLE_LETTERS) for probe in _PROBES)


def _includes(text: bytes) -> Iterator[Include]:
    yield from (_include(found) for found in _DIRECTIVE.finditer(text) if _starts_line(found))
    if b"import" in text:
        yield from (
            _include(found) for found in _HEADER_UNIT.finditer(text) if _starts_line(found, b"export")
        )
    if b"dependency" in text:
        # Within _Pragma("..."), the quotes are escaped.
        yield from map(_include, _DEPENDENCY.finditer(text.replace(b'\\"', b'"')))
    if b"__has" in text:
        yield from filter(None, map(_probed, _PROBE.finditer(text)))
    for found in _ASSEMBLER.finditer(_as_assembler_sees(text) if b"asm" in text else text):
        name = found["escaped"] or found["plain"]
        yield Include(Form.ANYWHERE, os.fsdecode(name)) if name else Include(Form.COMPUTED, "")


def _probed(found: re.Match[bytes]) -> Include | None:
    before = _line_before(found)
    if _ONLY_NAMED.search(before):
        return None
    is_prose = before.startswith((b"//", b"/*", b"* ")) and b"*/" not in before
    if is_prose or not (found["call"] or _WITHIN_MACRO.search(before.partition(b"//")[0])):
        return None
    # A macro's probe looks beside the file that uses it, and its name can hold a parameter.
    return Include(Form.COMPUTED, "") if _WITHIN_MACRO.search(before) else _include(found)


def _starts_line(found: re.Match[bytes], allowed: bytes = b"") -> bool:
    before = _line_before(found).removesuffix(allowed).rstrip(_SPACE)
    return not before or before.endswith(b"*/")


def _line_before(found: re.Match[bytes]) -> bytes:
    text = found.string[max(0, found.start() - _LINE_BYTES) : found.start()]
    return text.rpartition(b"\n")[2].rpartition(b"\r")[2].strip(_SPACE)


def _include(found: re.Match[bytes]) -> Include:
    name = found["quoted"] if found["angled"] is None else found["angled"]
    if name is None:
        return Include(Form.COMPUTED, "")
    form = Form.ANYWHERE if found["next"] else Form.QUOTED if found["angled"] is None else Form.ANGLED
    return Include(form, os.fsdecode(name))


def _spliced(text: bytes) -> bytes:
    return _CONTINUATION.sub(b"", text) if b"\\" in text else text


def _as_assembler_sees(text: bytes) -> bytes:
    def character(found: re.Match[bytes]) -> bytes:
        return bytes([int(found[1], 16) if found[1] else int(found[2], 8)]).replace(b'"', b'\\"')

    return _ADJACENT_STRINGS.sub(b"", _NUMERIC_ESCAPE.sub(character, text))
