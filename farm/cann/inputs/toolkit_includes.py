"""The names that a toolkit's headers look for in the include folders, where a tree may have such a file."""

import contextlib
import os

from farm.action import Frozen
from farm.cann.compiler.toolkit import Toolkit
from farm.cann.inputs.includes import Form, defined_names, find_includes
from farm.system.files import as_text, read_file


class ToolkitIncludes(Frozen):
    names: tuple[str, ...] = ()
    # A header takes a name from a macro, which a tree can define.
    has_computed: bool = False


def toolkit_includes(toolkit: Toolkit) -> ToolkitIncludes:
    place = f"includes of {toolkit.home}"
    text = toolkit.digests.remembered(place, toolkit.id, lambda: _scan(toolkit).model_dump_json())
    return ToolkitIncludes.model_validate_json(text)


def _scan(toolkit: Toolkit) -> ToolkitIncludes:
    names, defined, has_computed = set(), set(), False
    for path in (*toolkit.headers, *toolkit.host_headers):
        # What this user cannot read, its compiles cannot either.
        with contextlib.suppress(OSError):
            data, folder = read_file(path), os.path.dirname(path)
            defined |= {name for _, name in defined_names(data)}
            for form, name in find_includes(data):
                has_computed |= form is Form.COMPUTED
                if not (form is Form.QUOTED and os.path.isfile(f"{folder}/{name}")):
                    names.add(name)
    relative = (name for name in names | (defined if has_computed else set()) if name[:1] not in ("", "/"))
    return ToolkitIncludes(names=tuple(sorted(map(as_text, relative))), has_computed=has_computed)
