"""Under which type the index files a kernel, with which `params`, and when it drops a type."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

_SHARED_MODES = ("simplifiedKeyMode", "optionalInputMode", "optionalOutputMode")
Params = dict[str, list[Any]]

_SIDES = ("inputs", "outputs")
_DTYPE_MODES = {"DtypeByte": "bit"}
_FORMAT_MODES = {
    "FormatDefault": "nd_agnostic",
    "FormatAgnostic": "static_nd_agnostic",
    "FormatFixed": "normal",
}


@dataclass
class FiledType:
    """What the kernels filed under one type have in common."""

    first_kernel: str
    modes: dict[str, Any]
    # Of the kernels that have no null tensor.
    first_params: Params | None = None
    last_params: Params | None = None
    met_null_tensor: bool = False
    conflict: str | None = None
    operators: set[str] = field(default_factory=set)

    @property
    def params(self) -> Params | None:
        return self.last_params if self.met_null_tensor else self.first_params

    @property
    def drop_reason(self) -> str | None:
        return self.conflict or ("all of its kernels have a null tensor" if self.params is None else None)

    def heading(self) -> dict[str, Any]:
        return without_nulls({"dynamicRankSupport": True, **self.modes, "params": self.params})

    def add(self, kernel: str, support: Mapping[str, Any], params: Params | None) -> None:
        self.met_null_tensor |= params is None
        self.conflict = self.conflict or self._conflict(kernel, support, params)
        if params is not None:
            self.last_params = params
            if self.first_params is None:
                self.first_params = params

    def _conflict(self, kernel: str, support: Mapping[str, Any], params: Params | None) -> str | None:
        if support.get("simplifiedKey") is None:
            return f"{kernel} has no simplifiedKey"
        difference = next((mode for mode in _SHARED_MODES if support.get(mode) != self.modes[mode]), None)
        if not difference and not self.met_null_tensor and self.params is not None and params is not None:
            difference = params_difference(self.params, params)
        return difference and f"{self.first_kernel} and {kernel} differ in {difference}"


class IndexTypes:
    """Takes kernels in the order of their paths."""

    def __init__(self, soc: str) -> None:
        self._soc = soc
        self.types: dict[str, FiledType] = {}

    def add(self, kernel: str, operator: str, support: Mapping[str, Any]) -> str:
        """Files the kernel, and returns its type: the start of its name, whatever its operator is."""
        name, params = kernel.partition("_")[0], params_of(support)
        if name not in self.types:
            self.types[name] = FiledType(kernel, {mode: support.get(mode) for mode in _SHARED_MODES})
        self.types[name].add(kernel, support, params)
        self.types[name].operators.add(operator)
        return name

    def warnings(self) -> list[tuple[str, str]]:
        """Each operator that is dropped or misfiled, with a sentence that says why."""
        return [
            (operator, self._warning(operator, name, filed))
            for name, filed in sorted(self.types.items())
            for operator in sorted(filed.operators)
            if filed.drop_reason or operator != name
        ]

    def _warning(self, operator: str, name: str, filed: FiledType) -> str:
        others = ", ".join(sorted(filed.operators - {operator}))
        place = f"under {name!r}" + (f", together with those of {others}" if others else "")
        rename = f"Start each bin_filename with {operator}_."
        if not filed.drop_reason:
            return (
                f"{operator} is misfiled in the {self._soc} index: it has kernels {place}, "
                f"where the runtime will not look. {rename}"
            )
        dropped = f"{operator} is dropped from the {self._soc} index"
        if operator != name:
            return f"{dropped}: its kernels are filed {place}, and {filed.drop_reason}. {rename}"
        if others:
            return f"{dropped}: its kernels are filed {place}, and {filed.drop_reason}."
        return f"{dropped}: {filed.drop_reason}."


def params_of(support: Mapping[str, Any]) -> Params | None:
    """None if the kernel has a null tensor."""
    if any(None in map(first_tensor, support.get(side) or ()) for side in _SIDES):
        return None
    params = {side: _side(support[side]) for side in _SIDES if support.get(side) is not None}
    if support.get("attrs") is not None:
        params["attrs"] = [
            attr and without_nulls({"name": attr.get("name"), "mode": attr.get("mode")})
            for attr in support["attrs"]
        ]
    return params


def params_difference(ours: Params, theirs: Params) -> str | None:
    """What keeps two kernels from sharing an index entry, if anything does."""
    if ours == theirs:
        return None
    for part in (*_SIDES, "attrs"):
        if len(ours.get(part, ())) != len(theirs.get(part, ())):
            return f"the number of {part}"
    for side in _SIDES:
        for at, pair in enumerate(zip(ours.get(side, ()), theirs.get(side, ()), strict=True)):
            one, other = ({"formatMode": "normal"} | first_tensor(parameter) for parameter in pair)
            if fields := [key for key in one | other if one.get(key) != other.get(key)]:
                return f"the {' and '.join(fields)} of {side}[{at}]"
    return None


def first_tensor(parameter: Any) -> Any:
    """A list parameter is represented by its first tensor."""
    return next(iter(parameter), {}) if isinstance(parameter, list) else parameter


def without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def _side(parameters: list[Any]) -> list[Any]:
    # Every dynamic parameter shows this one list, so each shows all of them. The runtime expects that.
    dynamic: list[dict[str, Any]] = []
    side: list[Any] = []
    for parameter in parameters:
        if not isinstance(parameter, list):
            side.append(_tensor(parameter))
        elif first_tensor(parameter).get("paramType") == "dynamic":
            dynamic.append(_tensor(parameter[0]))
            side.append(dynamic)
    return side


def _tensor(tensor: Any) -> dict[str, Any]:
    dtype_mode, format_mode = tensor.get("dtype_match_mode"), tensor.get("format_match_mode")
    return without_nulls(
        {
            "name": tensor.get("name"),
            "index": tensor.get("index"),
            "paramType": tensor.get("paramType"),
            "dtypeMode": _DTYPE_MODES.get(dtype_mode, dtype_mode),
            "formatMode": _FORMAT_MODES.get(format_mode, format_mode),
        }
    )
