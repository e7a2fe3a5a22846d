"""The extra list entries through which one kernel also serves a second dtype."""

import copy
import hashlib
import json
from collections.abc import Callable
from typing import Any

ListEntry = dict[str, Any]

_BFLOAT16_SOCS = {"ascend910b", "ascend910_93", "ascend950", "ascend350"}
_SPLIT_V_SOCS = _BFLOAT16_SOCS | {"ascend910", "ascend310p"}
_FILTER_GRADIENTS = {"Conv2DBackpropFilter", "Conv3DBackpropFilter"}
_INT64_CODE = "9"
_OUTPUT_KEYS = ("dtype", "format", "ori_format", "shape", "ori_shape", "range", "ori_range")


def alias(op_type: str, soc: str, kernel: str, entry: ListEntry) -> ListEntry | None:
    if soc in _BFLOAT16_SOCS and "MatMulV2" in kernel:
        return _as_bfloat16(entry, inputs=2)
    if soc in _BFLOAT16_SOCS and op_type in _FILTER_GRADIENTS:
        return _as_bfloat16(entry, inputs=3)
    if soc in _SPLIT_V_SOCS and op_type == "SplitV":
        return _with_int64_split_dim(entry)
    return None


def _as_bfloat16(original: ListEntry, inputs: int) -> ListEntry | None:
    entry = copy.deepcopy(original)
    entry.pop("staticKey", None)
    halves = [tensor for tensor in entry["inputs"][:inputs] + entry["outputs"][:1] if _is(tensor, "float16")]
    for tensor in halves:
        tensor["dtype"] = "bfloat16"
    return entry if halves else None


def _with_int64_split_dim(original: ListEntry) -> ListEntry | None:
    if len(original["inputs"]) < 3 or not _is(original["inputs"][2], "int32"):
        return None
    entry = copy.deepcopy(original)
    entry["inputs"][2]["dtype"] = "int64"
    if "simplifiedKey" in entry:
        entry["simplifiedKey"] = [_with_third_tensor_int64(key) for key in entry["simplifiedKey"]]
    entry["staticKey"] = _static_key(entry)
    return entry


def _is(tensor: Any, dtype: str) -> bool:
    return isinstance(tensor, dict) and tensor.get("dtype") == dtype


def _with_third_tensor_int64(key: str) -> str:
    fields = key.split("/")
    third = [at for at, field in enumerate(fields) if "=" in field][-1] + 3
    fields[third] = ",".join([_INT64_CODE, *fields[third].split(",")[1:]])
    return "/".join(fields)


def _static_key(entry: ListEntry) -> str:
    hashed = {
        "attrs": _each(_attr_fields, entry.get("attrs")),
        "inputs": _each(_input_fields, entry["inputs"]),
        "outputs": _each(lambda tensor: _fields(tensor, _OUTPUT_KEYS), entry["outputs"]),
    }
    return hashlib.sha256(json.dumps(hashed, separators=(",", ":")).encode()).hexdigest()


def _each(reduce: Callable[[ListEntry], ListEntry], value: Any) -> Any:
    """Reduces every object in `value`, keeping its lists and nulls."""
    if isinstance(value, list):
        return [_each(reduce, item) for item in value]
    return None if value is None else reduce(value)


def _attr_fields(attr: ListEntry) -> ListEntry:
    keyed_by_value = attr.get("value") is not None and attr.get("dtype") in ("bool", "string")
    return _fields(attr, ("dtype", "value") if keyed_by_value else ("dtype",))


def _input_fields(tensor: ListEntry) -> ListEntry:
    fields = _fields(tensor, ("dtype", "format", "shape"))
    return fields | {"dtype": "int8"} if _is(tensor, "bool") else fields


def _fields(source: ListEntry, keys: tuple[str, ...]) -> ListEntry:
    return {key: source[key] for key in keys if key in source}
