"""What a valid binary JSON is. The models only judge: the compiler gets each entry as it was written."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    ValidationError,
    model_validator,
)

_ONE, _MANY = "<tensor>", "<list>"
_VALUE_KEYS = {"value", "value_list", "value_range"}


class Strict(BaseModel):
    model_config = ConfigDict(strict=True)


class Tensor(Strict):
    name: str | None = None
    dtype: str | None = None
    format: str | None = None
    paramType: str | None = None
    shape: list[int] | None = None
    range: list[list[int | None]] | None = None
    ori_range: list[list[int | None]] | None = None
    dtype_match_mode: str | None = None
    format_match_mode: str | None = None


Parameter = Annotated[
    Annotated[Tensor | None, Tag(_ONE)] | Annotated[list[Tensor | None], Tag(_MANY)],
    Discriminator(lambda value: _MANY if isinstance(value, list) else _ONE),
]


class Attr(Strict):
    name: str
    dtype: str
    value: Any = None
    value_list: Any = None
    value_range: Any = None
    range_mode: Any = None

    @model_validator(mode="after")
    def _has_one_value(self) -> "Attr":
        given = self.model_fields_set
        if len(given & _VALUE_KEYS) != 1:
            raise ValueError("give exactly one of value (which may be null), value_list and value_range")
        if "value_range" in given and "range_mode" not in given:
            raise ValueError("value_range needs a range_mode")
        return self


class KernelEntry(Strict):
    bin_filename: str | None = Field(default=None, min_length=1)
    simplified_key: str | None = None
    inputs: list[Parameter]
    outputs: list[Parameter]
    attrs: list[Attr | None] | None = None

    @model_validator(mode="after")
    def _can_be_keyed(self) -> "KernelEntry":
        for attr in self.attrs or ():
            if attr and "value" not in attr.model_fields_set and not self.simplified_key:
                raise ValueError(f"attr {attr.name} has a value_list or value_range, so add a simplified_key")
        return self

    @model_validator(mode="after")
    def _can_be_named(self) -> "KernelEntry":
        if self.bin_filename is not None:
            return self
        if self.attrs is None or any(isinstance(item, list) for item in self.inputs + self.outputs):
            raise ValueError("add a bin_filename; none is derived without attrs, or with a list parameter")
        return self


class Document(Strict):
    op_type: str
    op_list: list[KernelEntry]
    status_check: str = "true"
    comment: Literal["single ops"] = "single ops"


def schema_problems(document: Any) -> list[str]:
    """A sentence for each fault, which names the kernel and the field."""
    try:
        Document.model_validate(document)
    except ValidationError as error:
        return [
            f"{_place(document, fault['loc'])}: {_complaint(fault['type'], fault['msg'])}."
            for fault in error.errors()
        ]
    return []


def field_path(location: Sequence[int | str]) -> str:
    steps = (
        f"[{step}]" if isinstance(step, int) else f".{step}" for step in location if step not in (_ONE, _MANY)
    )
    return "".join(steps).removeprefix(".")


def _place(document: Any, location: Sequence[int | str]) -> str:
    if len(location) < 2:
        return field_path(location) or "the top level"
    entry = document["op_list"][location[1]]
    name = entry.get("bin_filename") if isinstance(entry, dict) else None
    return (f"kernel {name[:100]}, " if name and isinstance(name, str) else "") + field_path(location)


def _complaint(kind: str, message: str) -> str:
    return "Input should be an object" if kind == "model_type" else message.removeprefix("Value error, ")
