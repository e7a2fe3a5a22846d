"""The size limit that a shared store keeps for itself, so that one user's settings cannot empty it."""

from typing import Literal

from pydantic import BaseModel

from farm.settings import WantedLimit
from farm.store.store import Store

_KEY = "limit"


class SavedLimit(BaseModel):
    version: Literal[1] = 1
    size: int
    # Each of these may replace those before it. A setting may also raise what a setting has given.
    given_by: Literal["default", "setting", "command"]


def saved_limit(store: Store) -> SavedLimit | None:
    return store.load_models(SavedLimit, "marks", [_KEY])[0]


def save_limit(store: Store, limit: SavedLimit) -> None:
    store.save("marks", {_KEY: limit.model_dump_json().encode()})


def has_limit(store: Store, wanted: WantedLimit) -> bool:
    return wanted.size is not None or bool(limit_of(store, wanted, 0))


def limit_of(store: Store, wanted: WantedLimit, used: int) -> SavedLimit | None:
    """None if it has none, or if a default would have to shrink a store that has had another so far."""
    if wanted.size is None:
        return saved if (saved := saved_limit(store)) and saved.given_by == "command" else None
    own = SavedLimit(size=wanted.size, given_by="default" if wanted.is_default else "setting")
    if not wanted.is_shared:
        return own
    if not (saved := saved_limit(store)):
        return None if wanted.is_default and used > wanted.size else own
    gives_way = saved.given_by == "default" or (saved.given_by == "setting" and saved.size < wanted.size)
    return own if gives_way and not wanted.is_default else saved
