"""The size limit that a shared store keeps for itself, so that one user's settings cannot empty it."""

from typing import Literal

from pydantic import BaseModel

from farm.settings import WantedLimit
from farm.store.store import Store

_KEY = "limit"


class SavedLimit(BaseModel):
    version: Literal[1] = 1
    size: int
    # `farm cache limit` has given it. Any other limit may be raised by a setting.
    is_fixed: bool = False


def saved_limit(store: Store) -> SavedLimit | None:
    return store.load_models(SavedLimit, "marks", [_KEY], as_use=True)[0]


def save_limit(store: Store, limit: SavedLimit) -> None:
    store.save("marks", {_KEY: limit.model_dump_json().encode()})


def has_limit(store: Store, wanted: WantedLimit) -> bool:
    return wanted.size is not None or bool(limit_of(store, wanted, 0))


def limit_of(store: Store, wanted: WantedLimit, used: int) -> SavedLimit | None:
    """None if it has none, or if a default would have to shrink a store that has had another so far."""
    if wanted.size is None:
        return saved if (saved := saved_limit(store)) and saved.is_fixed else None
    own = SavedLimit(size=wanted.size)
    if not wanted.is_shared:
        return own
    if not (saved := saved_limit(store)):
        return None if wanted.is_default and used > wanted.size else own
    return own if wanted.size > saved.size and not (wanted.is_default or saved.is_fixed) else saved
