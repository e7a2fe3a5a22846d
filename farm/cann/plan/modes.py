"""Decides an operator's impl modes and its simplified-key mode."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pydantic import BaseModel, TypeAdapter, ValidationError

from farm.cann.names import checked_name
from farm.cann.parsing import NO_SECTION, Ini, look_up, read_ini, read_json
from farm.cann.plan.binary_schema import field_path
from farm.cann.tree import Tree
from farm.errors import InputError

USUAL_MODE = "high_performance"
COMBINED_MODE = "all"
OPTIONAL = "optional"


@dataclass(frozen=True)
class Pass:
    """One compile of all of an operator's entries."""

    mode: str
    impl_mode: str
    key_mode: str | None


class _ConfigEntry(BaseModel):
    name: str = ""
    compute_units: list[str] = []
    impl_mode: str | None = None


class ModeRules:
    """The files of a tree that have a say in modes, for one SOC. Each is read once."""

    def __init__(self, tree: Tree, soc: str, warnings: list[str]) -> None:
        self._soc = soc
        self._warnings = warnings
        self._modes_file = tree.root / "scripts/kernel/binary_config/all_ops_impl_mode.ini"
        self._defaults_file = self._modes_file.with_name("ascendc_config.json")
        files = (tree.tbe / f"config/kernel-options-{scope}.ini" for scope in (soc, "ALL"))
        self.kernel_options: dict[Path, Ini] = {
            path: read_ini(path, warnings)
            for path in files
            if tree.profile.reads_kernel_options and path.exists()
        }

    def passes(self, op_type: str, key_ini: Path | None) -> list[Pass]:
        where, listed, key_option = self._options(op_type)
        all_optional = len(listed) > 1 and listed[-1] == OPTIONAL
        modes = (listed[:-1] if all_optional else listed) or self._listed_modes(op_type)
        if key_option:
            key_mode, default = _key_mode(key_option, f"{where} simplified_key"), [USUAL_MODE]
        else:
            key_mode, default = self._ini_key_mode(op_type, key_ini), self._default_modes(op_type)
        if len(default) > 1:
            return [Pass(COMBINED_MODE, ",".join([*default, OPTIONAL]), key_mode)]
        return [
            Pass(mode, f"{mode},{OPTIONAL}" if all_optional or mode in default else mode, key_mode)
            for mode in modes
        ]

    def _options(self, op_type: str) -> tuple[str, list[str], str]:
        """Where the operator's kernel options are, the modes that they list, and their key mode."""
        for path, sections in self.kernel_options.items():
            modes, key_mode = self._settings(path, sections, op_type, "impl_mode", "simplified_key")
            if modes or key_mode:
                where = f"{path}: [{op_type}]"
                return where, _mode_list(modes, f"{where} impl_mode"), key_mode
        return "", [], ""

    def _ini_key_mode(self, op_type: str, key_ini: Path | None) -> str | None:
        if key_ini is None:
            return "0"
        [default] = self._settings(key_ini, read_ini(key_ini, self._warnings), op_type, "default")
        return _key_mode(default or "0", f"{key_ini}: [{op_type}] default")

    def _settings(self, path: Path, sections: Ini, op_type: str, *keys: str) -> list[str]:
        section = look_up(sections, op_type, path, self._warnings) or {}
        return [look_up(section, key, f"{path}: [{op_type}]", self._warnings) or "" for key in keys]

    def _listed_modes(self, op_type: str) -> list[str]:
        line = look_up(self._mode_lines, op_type, self._modes_file, self._warnings)
        return _mode_list(line or "", f"{self._modes_file}: {op_type}") or [USUAL_MODE]

    def _default_modes(self, op_type: str) -> list[str]:
        line = self._defaults.get(op_type, "")
        return _mode_list(line, f"{self._defaults_file}: {op_type}") or [USUAL_MODE]

    @cached_property
    def _mode_lines(self) -> dict[str, str]:
        if not self._present(self._modes_file):
            return {}
        return read_ini(self._modes_file, self._warnings).get(NO_SECTION, {})

    @cached_property
    def _defaults(self) -> dict[str, str]:
        if not self._present(self._defaults_file):
            return {}
        try:
            entries = TypeAdapter(list[_ConfigEntry]).validate_python(read_json(self._defaults_file))
        except ValidationError as error:
            fault = error.errors()[0]
            place = field_path(fault["loc"]) or "the top level"
            raise InputError(f"{self._defaults_file}: {place}: {fault['msg']}.") from None
        return {
            entry.name: entry.impl_mode
            for entry in reversed(entries)
            if entry.impl_mode is not None and self._soc in entry.compute_units
        }

    def _present(self, path: Path) -> bool:
        if not (present := path.exists()):
            self._warnings.append(f"{path} is missing, so the modes that it would set are {USUAL_MODE}.")
        return present


def mode_of_flag(impl_mode: str) -> str:
    """The mode that `--impl_mode` stands for, as it appears in kernel names."""
    modes = [mode for mode in flag_items(impl_mode) if mode != OPTIONAL] or [OPTIONAL]
    return COMBINED_MODE if len(modes) > 1 else modes[0]


def flag_items(impl_mode: str) -> list[str]:
    return [item for item in "".join(impl_mode.split()).split(",") if item]


def _mode_list(text: str, where: str) -> list[str]:
    modes = dict.fromkeys(mode.strip() for mode in text.split(","))
    return [checked_name(mode, where) for mode in modes if mode]


def _key_mode(text: str, where: str) -> str | None:
    if text not in ("0", "1", "None"):
        raise InputError(f"{where} is {text!r}. Write 0, 1 or None.")
    return None if text == "None" else text
