"""The Celery worker inside the daemon: a pool of threads that runs the farm's tasks."""

import threading
import time
from collections.abc import Callable
from typing import Any, get_args

from celery.worker.consumer import Consumer
from kombu.transport.virtual import QoS

from farm.action import StepKind
from farm.board.celery_app import celery_app, own_queue, queue, task_name, wake
from farm.errors import FarmError
from farm.system.redis_client import RETRY_PAUSE, SOCKET_TIMEOUT, RedisClient

# A message means nothing once its task has ended, so none is put back, or dumped to a file.
QoS.restore_at_shutdown = False
# Enough to give up on a dead connection and make a new one, several times over.
MAX_SECONDS_WITHOUT_MESSAGES = 4 * SOCKET_TIMEOUT


class _PromptConsumer(Consumer):
    """Reconnects at once. Celery's own pauses grow to 30 s, and no setting shortens them."""

    def ensure_connected(self, conn: Any) -> Any:
        return conn.ensure_connection(interval_start=RETRY_PAUSE, interval_step=0, interval_max=RETRY_PAUSE)


class CeleryWorker:
    def __init__(
        self, name: str, client: RedisClient, threads: int, work: Callable[[StepKind], None]
    ) -> None:
        self._name = name
        self._client = client
        self._threads = threads
        self._queues = {own_queue(name)}
        self._work = work
        self._consumer: Any = None
        self._last_wake = self._seconds_without_messages = 0.0
        self._thread = threading.Thread(target=self._serve, name="celery", daemon=True)
        self._app = celery_app(client, self._queues)
        # The pool's threads look their tasks up in the default app.
        self._app.set_default()
        self._app.conf.worker_consumer = _PromptConsumer
        for kind in get_args(StepKind):
            self._app.task(name=task_name(kind), shared=False)(self._task(kind))

    def start(self) -> None:
        self._thread.start()

    def check(self) -> None:
        """A worker that beat on without Celery would seem able to take work, and never would."""
        if not self._thread.is_alive() or self._seconds_without_messages > MAX_SECONDS_WITHOUT_MESSAGES:
            raise FarmError(
                "Celery receives no messages, though Redis answers. Check that the ACL allows LPUSH and "
                "BRPOP on farm:*, and start the worker again; FARM_LOG_LEVEL=debug shows more."
            )

    def listen_to(self, shared_queues: set[str]) -> None:
        wanted = {own_queue(self._name), *shared_queues}
        added, dropped, self._queues = wanted - self._queues, self._queues - wanted, wanted
        for name in added:
            self._app.amqp.queues.add(queue(name))
        if consumer := self._consumer:
            for name in added:
                consumer.call_soon(consumer.add_task_queue, name)
            for name in dropped:
                consumer.call_soon(consumer.cancel_task_queue, name)

    def wake_self(self, kind: StepKind, slots: int) -> None:
        if not slots:
            return
        name, now = own_queue(self._name), time.monotonic()
        # A longer gap was an outage, a freeze or a lack of work, and is not Celery's fault.
        self._seconds_without_messages += min(1, now - self._last_wake)
        self._last_wake = now
        if not self._client.once(lambda: self._client.redis.exists(name)):
            wake(self._app, kind, name, slots)

    def _serve(self) -> None:
        # Mingle, gossip and events would add a second to the start, and the board does their jobs.
        controller: Any = self._app.WorkController(
            hostname=f"farm@{self._name}",
            queues=sorted(self._queues),
            pool_cls="threads",
            concurrency=self._threads,
            without_mingle=True,
            without_gossip=True,
            without_heartbeat=True,
        )
        self._consumer = controller.consumer
        controller.start()

    def _task(self, kind: StepKind) -> Callable[[], None]:
        def claim_and_run() -> None:
            self._seconds_without_messages = 0
            self._work(kind)

        return claim_and_run
