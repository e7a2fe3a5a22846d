"""The names that a toolkit's headers look for in the include folders, where a tree may have such a file."""

import contextlib
import os
from collections.abc import Iterator

from farm.action import Frozen, digest_of
from farm.cann.compiler.toolkit import Toolkit
from farm.cann.inputs.includes import (
    PROBE_NAMES,
    Form,
    defined_names,
    find_includes,
    identifiers,
    macros_that_use,
    may_start_a_probe,
    possible_names,
    probe_pieces,
    spell_a_probe,
)
from farm.system.files import as_text, read_file, stamp


class ToolkitIncludes(Frozen):
    names: tuple[str, ...] = ()
    # A header takes a name from a macro, which a tree can define.
    has_computed: bool = False
    # The macros that stand for `__has_include`. A source that uses one looks for a file.
    probe_macros: frozenset[str] = frozenset()


def toolkit_includes(toolkit: Toolkit) -> ToolkitIncludes:
    place = f"includes of {toolkit.home}"
    # With `ignore_host_headers`, the id does not change with those.
    mark = digest_of(repr([toolkit.id, *map(stamp, toolkit.host_headers)]).encode())
    text = toolkit.digests.remembered(place, mark, lambda: _scan(toolkit).model_dump_json())
    return ToolkitIncludes.model_validate_json(text)


def _scan(toolkit: Toolkit) -> ToolkitIncludes:
    names, defined, has_computed, macros = set(), set(), False, _probe_macros(toolkit)
    for folder, data in _headers(toolkit):
        defined |= {name for _, name in defined_names(data)}
        includes = find_includes(data)
        if any(form is Form.COMPUTED for form, _ in includes) or _probes_by_macro(data, macros):
            has_computed = True
            includes += possible_names(data)
        for form, name in includes:
            if not (form is Form.QUOTED and os.path.isfile(f"{folder}/{name}")):
                names.add(name)
    relative = (name for name in names | (defined if has_computed else set()) if name[:1] not in ("", "/"))
    texts = tuple(sorted(map(as_text, relative)))
    return ToolkitIncludes(names=texts, has_computed=has_computed, probe_macros=macros)


def _probe_macros(toolkit: Toolkit) -> frozenset[str]:
    macros, new = frozenset[str](), PROBE_NAMES
    while new:
        using = (data for _, data in _headers(toolkit) if any(name.encode() in data for name in new))
        found = frozenset[str]().union(*(macros_that_use(new, data) for data in using))
        new = found - macros - PROBE_NAMES
        macros |= new
    return macros


def _probes_by_macro(data: bytes, macros: frozenset[str]) -> bool:
    if macros and macros & identifiers(data):
        return True
    return may_start_a_probe(data) and spell_a_probe(probe_pieces(data))


def _headers(toolkit: Toolkit) -> Iterator[tuple[str, bytes]]:
    """The folder and the contents of each."""
    for path in (*toolkit.headers, *toolkit.host_headers):
        # What this user cannot read, its compiles cannot either.
        with contextlib.suppress(OSError):
            yield os.path.dirname(path), read_file(path)
