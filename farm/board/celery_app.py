"""The Celery side of the board. A message names no work: it wakes a slot, which then claims the best."""

import socket
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote

import redis
from celery import Celery
from kombu import Exchange, Queue
from kombu.exceptions import KombuError

from farm.action import StepKind
from farm.board.messages import KEY_PREFIX, Needs, own_queue
from farm.errors import FarmError
from farm.system.logging import log
from farm.system.redis_client import SOCKET_TIMEOUT, RedisClient

# A consumer waits for its answer with no time limit, so TCP has to notice that Redis's host is gone.
KEEPALIVE = {socket.TCP_KEEPIDLE: 2, socket.TCP_KEEPINTVL: 1, socket.TCP_USER_TIMEOUT: SOCKET_TIMEOUT * 1000}


def task_name(kind: StepKind) -> str:
    return f"farm.{kind}"


def shared_queue(soc: str | None = None, toolkit: str | None = None) -> str:
    return f"{soc}:{toolkit}" if soc else "jobs"


def queue_for(needs: Needs) -> str:
    worker = needs.tagged("worker")
    return own_queue(worker) if worker else shared_queue(needs.tagged("soc"), needs.tagged("toolkit"))


def queue(name: str) -> Queue:
    # Undeclared queues need no keys of Celery's own, which a Redis that comes back empty would lack.
    return Queue(name, Exchange("", no_declare=True), routing_key=name, no_declare=True)


def celery_app(client: RedisClient, queues: Iterable[str] = (), *, events: bool = False) -> Celery:
    app = Celery("farm", set_as_current=False, fixups=[])
    app.conf.update(
        **_broker(client),
        broker_transport_options={
            # Leases do this job. Celery's own redelivery takes minutes, and stops a worker if Redis restarts.
            "ack_emulation": False,
            "global_keyprefix": KEY_PREFIX,
            "priority_steps": [0],
            "socket_timeout": SOCKET_TIMEOUT,
            "socket_connect_timeout": SOCKET_TIMEOUT,
            "socket_keepalive": True,
            "socket_keepalive_options": KEEPALIVE,
            "max_retries": 0,
        },
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        broker_channel_error_retry=True,
        accept_content=["json"],
        task_queues=[queue(name) for name in queues],
        task_ignore_result=True,
        # With early acknowledgement, a thread idles for a second between tasks.
        task_acks_late=True,
        worker_prefetch_multiplier=1,
        worker_disable_prefetch=True,
        worker_enable_prefetch_count_reduction=False,
        # The board decides when a shard runs.
        worker_disable_rate_limits=True,
        worker_enable_remote_control=events,
        worker_send_task_events=events,
    )
    return app


def check_for_events(client: RedisClient) -> None:
    """Without these, a worker with `celery_events` would connect and then receive nothing."""
    # kombu keeps the bindings of its control queues with ZADD GT.
    client.require_version((6, 2), "celery_events")
    try:
        client.call(lambda: client.redis.publish(f"{KEY_PREFIX}check", ""))
    except FarmError as error:
        raise FarmError(
            f"celery_events needs Redis's channels. {error} To allow them, run `deploy/setup.sh redis` "
            "again, or add &* to the user's ACL."
        ) from error


def wake(app: Celery, kind: StepKind, queue_name: str, slots: int) -> None:
    """A lost message costs a second at most, since workers also wake themselves."""
    destination: Any = queue(queue_name)
    try:
        with app.producer_or_acquire() as producer, producer.batch():
            for _ in range(slots):
                app.send_task(task_name(kind), queue=destination, producer=producer, retry=False)
    except (KombuError, redis.RedisError, OSError) as error:
        log.debug("wake_failed", queue=queue_name, cause=str(error))


def _broker(client: RedisClient) -> dict[str, Any]:
    """Restates the URL as redis-py read it, because Celery spells sockets and TLS differently."""
    given = client.redis.connection_pool.connection_kwargs
    user, password = (quote(given.get(key) or "", safe="") for key in ("username", "password"))
    login, database = f"{user}:{password}@" if user or password else "", given.get("db", 0)
    settings: dict[str, Any] = {}
    if "path" in given:
        url = f"redis+socket://{login}{quote(given['path'])}?virtual_host={database}"
    else:
        host = given.get("host", "localhost")
        url = f"redis://{login}{f'[{host}]' if ':' in host else host}:{given.get('port', 6379)}/{database}"
    if client.url.startswith("rediss://"):
        tls = {key: value for key, value in given.items() if key.startswith("ssl_")}
        settings["broker_use_ssl"] = {"ssl_cert_reqs": "required", **tls}
    return {"broker_url": url, **settings}
