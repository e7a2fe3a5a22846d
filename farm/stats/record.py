"""What is kept of a build for good."""

from typing import Literal, NamedTuple

from pydantic import BaseModel

from farm.journal import BuildState, Text


class OperatorUse(NamedTuple):
    name: Text
    slot_seconds: float
    # What all of its kernels come to, cached or not. With no kernels, this build does not tell.
    kernels: int = 0
    compile_seconds: float = 0
    tiling_keys: int = 0
    # 0 if a result was cached by a release that did not note it.
    object_bytes: int = 0


class WaitedSeconds(NamedTuple):
    """In seconds. `TimeSplit` says what each means."""

    for_worker: float = 0
    for_slot: float = 0
    short_of_slots: float = 0


class Part(BaseModel):
    """The kernels of one repository for one SOC. Jobs have no SOC."""

    repository: Text
    soc: Text
    # The scope of a night's cell. It is empty in any other build.
    cell: Text = ""
    commit: str = ""
    toolkit: str = ""
    slot_seconds: float = 0
    saved_seconds: float = 0
    # Only a night lists those that were cached.
    operators: list[OperatorUse] = []


class BuildUsage(BaseModel):
    version: Literal[1] = 1
    id: str
    command: str
    user: Text
    state: BuildState
    simulated: bool = False
    started: float
    seconds: float
    # By the hour of the day, in UTC.
    waits: dict[int, WaitedSeconds] = {}
    parts: list[Part] = []
