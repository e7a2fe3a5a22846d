"""Foresees, without the compiler, the parts of a kernel's `supportInfo` that the index judges it by."""

import json
from collections.abc import Mapping
from typing import Any

from farm.cann.output.index_types import first_tensor, without_nulls
from farm.cann.plan.modes import OPTIONAL, flag_items
from farm.cann.plan.plan import Kernel

_PLACEHOLDER = "gen_placeholder"
_OWN_KEY_MODE = 2
_KEYED_MODES = {
    *(OPTIONAL, "high_performance", "high_precision", "super_performance", "support_out_of_bound_index"),
    *("enable_float_32_execution", "enable_hi_float_32_execution", "keep_fp16"),
}
_FREE_FIELDS = {"name", "index", "dtype", "format", "paramType", "dtypeForBinQuery", "formatForBinQuery"}
_KEYED_VALUES: dict[str, list[Any]] = {
    "shape": [[-2]],
    "dtype_match_mode": ["DtypeByte"],
    "format_match_mode": ["FormatAgnostic", "FormatDefault", "FormatFixed"],
    "formatMode": ["normal", "nd_agnostic", "static_nd_agnostic"],
}


class PredictedSupportInfo:
    def __init__(self, kernel: Kernel) -> None:
        self._document = json.loads(kernel.document)
        self._entry = self._document["op_list"][0]
        self._impl_mode = self._entry.get("impl_mode") or kernel.flags["impl_mode"]
        self._key_flag = kernel.flags.get("simplified_key_mode")
        self._attrs = [
            attr for attr in self._entry.get("attrs") or () if attr and attr.get("value") is not None
        ]

    @property
    def op_type(self) -> str:
        return str(self._document["op_type"])

    def support_info(self) -> dict[str, Any]:
        """Its `simplifiedKey` is empty if there will be one, and absent if not."""
        placeholders = self._placeholder_sides()
        keyed = self._has_key()
        return without_nulls(
            {
                "simplifiedKeyMode": self._key_mode() if keyed else None,
                "simplifiedKey": [] if keyed else None,
                "optionalInputMode": _PLACEHOLDER if "inputs" in placeholders else None,
                "optionalOutputMode": _PLACEHOLDER if "outputs" in placeholders else None,
                **{part: self._entry.get(part) for part in ("inputs", "outputs", "attrs")},
            }
        )

    def refusal(self) -> str | None:
        """Why the compiler will fail this kernel, whatever its source."""
        for side in self._placeholder_sides():
            if None in self._entry[side]:
                return f"a null in {side} cannot be compiled with {_PLACEHOLDER}, which key mode 0 implies"
        if self._key_flag == "0" and self._setting("input") == "no_placeholder" and not self._own_key():
            return "optional_input_mode no_placeholder under key mode 0 needs a simplified_key"
        return None

    def _own_key(self) -> bool:
        return bool(self._entry.get("simplified_key"))

    def _setting(self, side: str) -> Any:
        return self._document.get(f"optional_{side}_mode", _PLACEHOLDER if self._key_flag == "0" else None)

    def _placeholder_sides(self) -> list[str]:
        modes = {"inputs": self._setting("input"), "outputs": self._setting("output")}
        if self._has_key() and not self._own_key() and (modes["inputs"] or self._key_mode() == 1):
            modes["outputs"] = modes["inputs"]
        return [side for side, mode in modes.items() if mode == _PLACEHOLDER and self._entry[side]]

    def _has_key(self) -> bool:
        if _KEYED_MODES.isdisjoint(flag_items(str(self._impl_mode))):
            return False
        if self._own_key():
            return True
        if self._key_flag != "0" and any(attr["dtype"] not in ("bool", "string") for attr in self._attrs):
            return False
        return all(map(_can_be_keyed, filter(None, map(first_tensor, self._entry["outputs"]))))

    def _key_mode(self) -> int:
        if self._own_key():
            return _OWN_KEY_MODE
        if self._key_flag is not None:
            return int(self._key_flag)
        inputs = [tensor for tensor in map(first_tensor, self._entry["inputs"]) if tensor]
        ends_optional = bool(inputs) and inputs[-1].get("paramType") == "optional"
        has_list = any(isinstance(item, list) for item in self._entry["inputs"] + self._entry["outputs"])
        return int(
            bool(self._attrs)
            or (has_list and self._document.get("dynamic_param_mode") != "folded_with_desc")
            or (ends_optional and self._setting("input") != _PLACEHOLDER)
        )


def _can_be_keyed(tensor: Mapping[str, Any]) -> bool:
    return "shape" in tensor and all(
        field in _FREE_FIELDS or value in _KEYED_VALUES.get(field, ()) for field, value in tensor.items()
    )
