"""The `params` of an index entry: an operator's signature, without dtypes or shapes."""

from collections.abc import Mapping
from typing import Any

Params = dict[str, list[Any]]

_SIDES = ("inputs", "outputs")
_DTYPE_MODES = {"DtypeByte": "bit"}
_FORMAT_MODES = {
    "FormatDefault": "nd_agnostic",
    "FormatAgnostic": "static_nd_agnostic",
    "FormatFixed": "normal",
}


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
