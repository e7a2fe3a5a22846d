"""Reads a TOML file that users edit into a pydantic model, and words its mistakes for them."""

import typing
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import tomli
from pydantic import BaseModel, ValidationError

from farm.errors import InputError, suggestion

MAX_TOML_BYTES = 1 << 20

Model = TypeVar("Model", bound=BaseModel)
Location = Sequence[str | int]


def read_toml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_TOML_BYTES:
            raise InputError(f"{path} is larger than 1 MiB, the limit for a TOML file. Split it.")
        return tomli.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path and its mode.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (tomli.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}. Correct it there.") from error


def validate(model: type[Model], values: Mapping[str, Any], place: Callable[[Location], str]) -> Model:
    """`place` says where a location was written. Values are never quoted, since some are secrets."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        lines = []
        for problem in error.errors():
            location, cause = problem["loc"], problem["msg"].removeprefix("Value error, ").rstrip(".") + "."
            if problem["type"] == "extra_forbidden":
                known = _keys_at(model, location[:-1])
                cause = "unknown key." + (
                    suggestion(str(location[-1]), known) or f" Use: {', '.join(known)}."
                )
            lines.append(f"{place(location)}: {cause}")
        raise InputError("\n".join(lines)) from None


def _keys_at(model: type[BaseModel], location: Location) -> list[str]:
    for key in location:
        if isinstance(key, str) and (field := model.model_fields.get(key)):
            candidates = (field.annotation, *typing.get_args(field.annotation))
            model = next((c for c in candidates if hasattr(c, "model_fields")), model)  # type: ignore[assignment]
    return list(model.model_fields)
