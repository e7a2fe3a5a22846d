"""Keeps the variables that are meant for a user's own Celery programs from the Celery within farm."""

import os
import re

# Each would override what farm has configured, or end Celery with a traceback.
_FOR_CELERY = re.compile(
    r"(CELERY|KOMBU|BILLIARD)_\w*|C_(BENCH\w*|IMPDEBUG|REMDEBUG|STRICT_APP|WARN_APP|WNOCONF)"
    r"|FORKED_BY_MULTIPROCESSING|PICKLE_PROTOCOL|AUTOSCALE_KEEPALIVE|EVENTLET_NOBLOCK"
)
_set_aside: dict[str, str] = {}


def set_aside_celery_variables() -> None:
    """Celery reads some of them as soon as it is imported."""
    _set_aside.update(
        {name: os.environ.pop(name) for name in list(filter(_FOR_CELERY.fullmatch, os.environ))}
    )


def users_environment() -> dict[str, str]:
    """For the user's own commands."""
    return {**os.environ, **_set_aside}
