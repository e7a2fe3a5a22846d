"""The app for Celery's own tools, as in `celery -A workers.app inspect active`. It reads farm's settings."""

import sys

from celery.signals import worker_init

from farm.board.celery_app import celery_app, shared_queue
from farm.errors import FarmError, InputError
from farm.settings import load_settings
from farm.system.environment import set_aside_celery_variables
from farm.system.redis_client import RedisClient
from workers import tasks  # noqa: F401 - declares the tasks

set_aside_celery_variables()
try:
    settings = load_settings()
    if settings.redis_url is None:
        raise InputError(
            "Celery's tools need a farm to look at: set FARM_REDIS_URL, as in redis://HOST:6379/0."
        )
    client = RedisClient(settings.redis_url.get_secret_value(), retry_seconds=0)
except FarmError as error:
    print(f"error: {error}", file=sys.stderr)
    sys.exit(error.exit_code)

app = celery_app(client, [shared_queue()], events=True)


@worker_init.connect
def _refuse_plain_worker(**_: object) -> None:
    sys.exit("error: A worker needs more than Celery. Start it with `farm worker`.")
