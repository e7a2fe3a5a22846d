"""The name that the compiler derives for a kernel entry that has no `bin_filename`."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

_VECTOR_CORE_SOCS = {"ascend910b", "ascend910_93", "ascend950"}
_TENSOR_KEYS = (
    *("shape", "ori_shape", "format", "sub_format", "ori_format", "dtype", "range", "ori_range", "addr_type"),
    *("const_value", "use_L1_workspace", "L1_addr_flag", "L1_fusion_type"),
    *("split_index", "L1_workspace_size"),
    *("L1_addr_offset", "L1_valid_size", "is_first_layer", "slice_offset", "valid_shape", "total_shape"),
)


def core_type(soc: str) -> str:
    return "VectorCore" if soc in _VECTOR_CORE_SOCS else "AiCore"


def hashed_name(
    op_type: str, entry: Mapping[str, Any], core: str, impl_mode: str | None, core_count: int | None = None
) -> str:
    parts: list[Any] = [{"coreType": core, "coreNum": core_count, "implMode": impl_mode}]
    for tensor in map(normalised, [*entry["inputs"], *entry["outputs"]]):
        parts.append(tensor and {key: tensor.get(key) for key in ("shape", "dtype", "format")})
    for attr in entry["attrs"]:
        if attr is None or attr.get("value") is not None:
            parts.append(attr and {key: attr[key] for key in ("name", "dtype", "value")})
    return f"{op_type}_{hashlib.sha256(json.dumps(parts).encode()).hexdigest()}"


def normalised(written: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """A tensor as the compiler understands it; None if it stands for no tensor."""
    tensor = {key: written[key] for key in _TENSOR_KEYS if written and written.get(key) is not None}
    if tensor.keys() <= {"const_value"}:
        return None
    if tensor.get("format") == "FORMAT_RESERVED" or tensor.get("dtype") == "undefined":
        return None
    if "format" in tensor:
        tensor.setdefault("ori_format", tensor["format"])
    for key in tensor.keys() & {"range", "ori_range"}:
        tensor[key] = [[None if end == -1 else end for end in ends] for ends in tensor[key]]
    if "shape" in tensor:
        shape = tensor["shape"] = tensor["shape"] or [1]
        tensor.setdefault("ori_shape", shape)
        if len(tensor.get("range", ())) != len(shape):
            tensor["range"] = [[size, size] if size > 0 else [1, None] for size in shape]
    return tensor
