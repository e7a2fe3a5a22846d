"""The entries of ascendc_config.json, which give each operator its compile options."""

import contextlib
import json
from functools import cached_property
from typing import Any

from farm.cann.prepare.parsers import ANY
from farm.cann.prepare.repository import OPTIONS_FILE
from farm.cann.prepare.source_files import SourceFiles
from farm.cann.prepare.units import Units


class OptionEntries:
    def __init__(self, files: SourceFiles, units: Units) -> None:
        self._files, self._units = files, units

    def of(self, unit: str) -> list[Any]:
        return [entry for owner, _, entry in self._entries if owner in (unit, ANY)]

    def compile_options(self, op_type: str, soc: str) -> list[str]:
        with contextlib.suppress(TypeError, KeyError):
            own = (one for _, name, one in self._entries if name == op_type and soc in one["compute_units"])
            return [str(option) for entry in own for option in entry["compile_options"][soc]]
        return []

    @cached_property
    def _entries(self) -> list[tuple[str | None, str, Any]]:
        """Each with its unit and its name. A file that cannot be parsed is one entry, for all."""
        text = self._files.text(OPTIONS_FILE)
        try:
            named = [(str(entry["name"]), entry) for entry in json.loads(text)]
        except (ValueError, TypeError, KeyError, RecursionError):
            return [(ANY, ANY, text.decode(errors="replace"))]
        return [(ANY if name == "ALL" else self._units.unit_of(name, name), name, one) for name, one in named]
