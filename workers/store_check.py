"""Tries a worker's store from time to time. A worker that cannot use it would only fail builds."""

import contextlib
import secrets
import threading
import time

from farm.errors import FarmError
from farm.services import Services
from farm.settings import Settings
from farm.store.store import Store
from farm.system.retrying import Unavailable

CHECK_EVERY_TICKS, CHECK_AGAIN_TICKS = 60, 2


class StoreCheck:
    def __init__(self, settings: Settings) -> None:
        self._services = Services(settings.impatient())
        self._settings = settings
        self.problem = ""
        self._failing_since = 0.0

    def start(self) -> None:
        def forever() -> None:
            ticks = 0
            while True:
                if ticks % (CHECK_AGAIN_TICKS if self._failing_since else CHECK_EVERY_TICKS) == 0:
                    self.fails(has_waited=False)
                time.sleep(self._settings.tick)
                ticks += 1

        threading.Thread(target=forever, name="store check", daemon=True).start()

    def fails(self, *, has_waited: bool = True) -> bool:
        """Builds wait out an outage. So it counts only after the grace, for which a step `has_waited`."""
        try:
            store = self._services.carrier
            # A sweep can take the file at any time, but hardly three in a row.
            if not any(_gives_back_a_file(store) for _ in range(3)):
                raise FarmError(
                    f"{store.backend.address} does not give back what was written. Check its rights."
                )
        except FarmError as error:
            settings = self._settings
            grace = settings.bucket_grace if self._services.bucket else settings.redis_grace
            self._failing_since = self._failing_since or time.monotonic()
            may_pass = not (has_waited or self.problem) and time.monotonic() < self._failing_since + grace
            # While the board's own Redis is away or full, every build says so itself.
            is_excused = isinstance(error, Unavailable) and (
                may_pass or settings.store_place == settings.board_url
            )
            self.problem = "" if is_excused else f"cannot use its store: {error}"
        else:
            self.problem, self._failing_since = "", 0
        return bool(self.problem)


def _gives_back_a_file(store: Store) -> bool:
    digests = store.put(secrets.token_bytes(16))
    lost = store.unreadable(digests)
    # Builds can do without the right to delete.
    with contextlib.suppress(FarmError):
        store.backend.remove("blobs", digests)
    return not lost
