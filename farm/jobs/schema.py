"""What a job file may say, its placeholders, and how a mistake in it is worded."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    StrictBool,
    TypeAdapter,
    ValidationError,
)

from farm.action import DEVICE, SANDBOX
from farm.errors import InputError
from farm.settings import Name, Seconds
from farm.system.text_files import Location, read_toml, validate

MIN_MEMORY = 1 << 20
NAME = r"[A-Za-z_][A-Za-z0-9_-]*"
# What each needs in order to have a value.
BUILT_IN = {
    **dict.fromkeys(("file", "dir", "stem"), "the key `each`"),
    "cores": "the key `cores`",
    "device": "the key `devices`, and works only in `command` and `env`",
    "sandbox": "to be in `command`, `env` or `fingerprint`; other paths start at the sandbox anyway",
}
_BRACES = re.compile(rf"\{{(?P<literal>\{{{NAME}\}})\}}|(?<!\$)\{{(?P<name>{NAME})\}}")


def _text(value: Any) -> str:
    # 3.10 would come out as "3.1", and true as "True".
    if type(value) not in (str, int):
        raise ValueError("must be text or a whole number. Put it in quotes")
    for mark in ("\0", SANDBOX, DEVICE):
        if mark in str(value):
            raise ValueError(f"cannot contain {mark!r}. Remove it")
    return str(value)


def _list(value: Any) -> Any:
    if not isinstance(value, list):
        raise ValueError('must be a list, as in ["one", "two"]')
    return value


def _command(value: Any) -> Any:
    if not isinstance(value, list) or not value or value[0] == "":
        raise ValueError(
            'must be a list of a program and its arguments, as in ["sh", "-c", "make && ./test"]'
        )
    return value


def checked_label(label: str) -> str:
    try:
        return TypeAdapter(Name).validate_python(label)
    except ValidationError:
        raise ValueError(f"{label!r} is no label. Use letters, digits, '.', '_' and '-'") from None


def _variables(env: dict[str, str]) -> dict[str, str]:
    for name in env:
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise ValueError(f"{name!r} cannot name a variable. Use letters, digits and '_'")
    return env


def _matrix(matrix: dict[str, list[str]]) -> dict[str, list[str]]:
    for name, values in matrix.items():
        if name in BUILT_IN or not re.fullmatch(NAME, name):
            raise ValueError(
                f"{name!r} cannot name a placeholder. Use a word other than {', '.join(BUILT_IN)}"
            )
        if not values:
            raise ValueError(f"{name} has no values, so there would be no job. Give it one")
    return matrix


def _memory(value: Any) -> int:
    is_size = re.fullmatch(r"\s*[0-9]{1,16}(\.[0-9]+)?\s*([KMGT]i?B|[KMGTB])?\s*", str(value), re.IGNORECASE)
    size = int(TypeAdapter(ByteSize).validate_python(value)) if is_size else 0
    if size < MIN_MEMORY:
        raise ValueError('must be a size of at least 1 MiB, as in "512MiB" or "16GiB"')
    return size


Word = Annotated[str, BeforeValidator(_text)]
Words = Annotated[list[Word], BeforeValidator(_list)]
CommandWords = Annotated[list[Word], BeforeValidator(_command)]
Count = Annotated[int, Field(strict=True, ge=0, le=4096)]


class JobTable(BaseModel):
    """One `[[job]]`, as written. `docs/reference/jobs.md` says what each key does."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    name: Word
    command: CommandWords
    matrix: Annotated[dict[str, Words], AfterValidator(_matrix)] = {}
    each: Word | None = None
    inputs: Words = []
    exclude: Words = []
    outputs: Words = []
    env: Annotated[dict[str, Word], AfterValidator(_variables)] = {}
    cwd: Word = "."
    requires: Words = []
    toolkit: Word | None = None
    optional: StrictBool = False
    cores: Count = 0
    devices: Count = 0
    memory: Annotated[int, BeforeValidator(_memory)] = 0
    timeout: Annotated[Seconds, Field(strict=True)] | None = None
    cache: StrictBool = False
    fingerprint: CommandWords = []
    on: Literal["any-host", "every-host"] = "any-host"
    after: Words = []
    when: Literal["succeeded", "always"] = "succeeded"
    collect: Word | None = None


class _JobFile(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)

    version: Literal[1] = 1
    job: list[JobTable] = []


class JobFileError(Exception):
    """Something wrong with one key of one job. Whoever knows the file adds its name."""

    def __init__(self, job: str, key: str, cause: str) -> None:
        super().__init__(f"job {job!r}: {key}: {cause}")


def read_tables(path: Path) -> list[JobTable]:
    values = read_toml(path)

    def place(location: Location) -> str:
        if len(location) < 2 or not isinstance(location[1], int):
            return f"{path}: {location[0]}"
        table = values["job"][location[1]]
        name = table.get("name") if isinstance(table, dict) else None
        job = repr(name) if isinstance(name, str) else f"number {location[1] + 1}"
        key = "".join(f".{part}" if isinstance(part, str) else f", item {part + 1}" for part in location[2:])
        return f"{path}: job {job}" + (f": {key[1:]}" if key else "")

    if not isinstance(values.get("job"), dict) and (tables := validate(_JobFile, values, place).job):
        return tables
    raise InputError(f"{path} lists no jobs. Begin each with the line [[job]], in double brackets.")


def substitute(template: str, values: Mapping[str, str]) -> str:
    """Fills in `{name}`. All other braces stay as they are, so that shell, awk and JSON need little care.

    It makes one pass, so that a value is never searched for placeholders. An unknown one is a KeyError.
    """
    return _BRACES.sub(lambda found: found["literal"] or values[found["name"]], template)
