"""The Celery tasks, and the Celery worker inside the daemon. One run of a task is one shard.

A message on a queue names no shard, so that the board can choose one at the last moment. The worker takes
the message as a wake-up and claims a shard. Only then does it start a task, whose arguments describe
that shard. So a wake-up bears a task's name, but `_claim_first` takes it, and only `start_task` runs a task.
"""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, get_args

from celery import Task, shared_task
from celery.events.dispatcher import EventDispatcher
from celery.worker import strategy
from celery.worker.consumer import Consumer
from celery.worker.control import control_command
from kombu.transport.virtual import QoS

from farm.action import AUXILIARY_KINDS, StepKind
from farm.board.celery_app import celery_app, check_for_events, queue, queue_for, task_name, wake
from farm.board.messages import KEY_PREFIX, Claim, own_queue
from farm.errors import FarmError
from farm.system.redis_client import RETRY_PAUSE, SOCKET_TIMEOUT, RedisClient
from workers.slots import ShardFailed, Slots

# A message means nothing once it has been read, so none is put back, or dumped to a file.
QoS.restore_at_shutdown = False
# Enough to give up on a dead connection and make a new one, several times over.
MAX_SECONDS_WITHOUT_MESSAGES = 4 * SOCKET_TIMEOUT
Counts = dict[str, int]


class ShardTask(Task):  # type: ignore[type-arg]
    Strategy = "workers.tasks:_claim_first"
    throws = (ShardFailed,)
    # A process has one, which sets this.
    worker: "CeleryWorker"

    def run_shard(self) -> Counts:
        """A task's id is the token of its claim."""
        return self.worker.slots.run(str(self.request.id))


@shared_task(name=task_name("compile"), base=ShardTask, bind=True)
def compile_kernels(task: ShardTask, soc: str, target: str, steps: list[str]) -> Counts:
    """Compiles the kernels `steps` of the operator `target`."""
    return task.run_shard()


@shared_task(name=task_name("output_json"), base=ShardTask, bind=True)
def output_json(task: ShardTask, soc: str, target: str, steps: list[str]) -> Counts:
    """Makes the list of the operator `target`."""
    return task.run_shard()


@shared_task(name=task_name("job"), base=ShardTask, bind=True)
def job(task: ShardTask, soc: None, target: str, steps: list[str]) -> Counts:
    """Runs the job `target`."""
    return task.run_shard()


def _claim_first(task: ShardTask, app: Any, consumer: Any) -> Callable[..., None]:
    """What Celery does with a message. It asks for this again after each reconnection."""
    task.worker.starters[task.name] = strategy.default(task, app, consumer)
    if len(task.worker.starters) == len(get_args(StepKind)):
        task.worker.slots.can_start_tasks.set()

    def on_message(message: Any, _body: Any, acknowledge: Any, *_: Any) -> None:
        acknowledge(logging.getLogger("celery"), consumer.connection_errors)
        task.worker.wake_slot(beside_slots=task.name in map(task_name, AUXILIARY_KINDS))

    return on_message


@control_command()
def shutdown(_state: Any, **_: Any) -> None:
    """Replaces Celery's own, which would end its thread and leave the daemon without it."""
    os.kill(os.getpid(), signal.SIGTERM)


@control_command(args=[("queue", str)])
def cancel_consumer(_state: Any, **_: Any) -> dict[str, str]:
    """Replaces Celery's own. Without its queues, a worker would seem able to take work, and never would."""
    return {"error": "A farm's worker keeps its queues. To give it no more work, run `farm drain`."}


class _PromptConsumer(Consumer):
    """Reconnects at once. Celery's own pauses grow to 30 s, and no setting shortens them."""

    def ensure_connected(self, conn: Any) -> Any:
        # A replica accepts the connection and refuses the rest. Celery would spin, and log tracebacks.
        if self.restart_count > 0:
            time.sleep(2 * RETRY_PAUSE)
        return conn.ensure_connection(interval_start=RETRY_PAUSE, interval_step=0, interval_max=RETRY_PAUSE)


class _UnbufferedDispatcher(EventDispatcher):
    """Celery's buffer of task events is not made for a pool of threads."""

    def __init__(self, *args: Any, **options: Any) -> None:
        options["buffer_group"] = None
        super().__init__(*args, **options)


class CeleryWorker:
    def __init__(self, name: str, client: RedisClient, slots: Slots, *, events: bool) -> None:
        self.slots = slots
        # By task name: Celery's usual handling of a message, which runs the task in the pool.
        self.starters: dict[str, Callable[..., None]] = {}
        self._name, self._client, self._events = name, client, events
        self._queues = {own_queue(name)}
        self._consumer: Any = None
        self._last_wake = self._seconds_without_messages = 0.0
        self._thread = threading.Thread(target=self._serve, name="celery", daemon=True)
        self._app = celery_app(client, self._queues, events=events)
        # The pool's threads look their tasks up in the default app.
        self._app.set_default()
        self._app.conf.worker_consumer = _PromptConsumer
        self._app.events.dispatcher_cls = _UnbufferedDispatcher  # type: ignore[assignment]
        ShardTask.worker = self

    def start(self) -> None:
        if self._events:
            check_for_events(self._client)
        self._thread.start()

    def check(self) -> None:
        """A worker that kept sending heartbeats without Celery would seem able to work, and never would."""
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

    def wake_self(self, kind: StepKind) -> None:
        name, now = own_queue(self._name), time.monotonic()
        # A longer gap was an outage, a freeze or a lack of work, and is not Celery's fault.
        self._seconds_without_messages += min(1, now - self._last_wake)
        self._last_wake = now
        if not self._client.once(lambda: self._client.redis.exists(KEY_PREFIX + name)):
            wake(self._app, kind, name, 1)

    def wake_slot(self, *, beside_slots: bool) -> None:
        self._seconds_without_messages = 0
        self.slots.loop.wake(beside_slots=beside_slots)

    def start_task(self, claim: Claim) -> None:
        """The message does not travel through Redis, where it could be lost while its leases are held."""
        name, tickets = task_name(claim.needs.kind), [lease.ticket for lease in claim.leases]
        arguments = {
            "soc": claim.needs.tagged("soc"),
            "target": tickets[0].target,
            "steps": [t.name for t in tickets],
        }
        body: Any = (), arguments, {}
        message = SimpleNamespace(
            headers={"id": claim.token, "task": name, "argsrepr": "()", "kwargsrepr": repr(arguments)},
            body=body,
            payload=body,
            content_type=None,
            content_encoding=None,
            delivery_info={"exchange": "", "routing_key": queue_for(claim.needs)},
            properties={},
        )
        self.starters[name](message, None, _do_nothing, _do_nothing, [])

    def _serve(self) -> None:
        # Mingle and gossip would add a second to the start, and the board does their jobs.
        controller: Any = self._app.WorkController(
            hostname=f"farm@{self._name}",
            queues=sorted(self._queues),
            pool_cls="threads",
            # Twice, since the next task may start before one has ended. And one more, since Celery reads
            # messages only with a thread to spare.
            concurrency=2 * self.slots.max_tasks + 1,
            without_mingle=True,
            without_gossip=True,
            without_heartbeat=not self._events,
        )
        self._consumer = controller.consumer
        controller.start()


def _do_nothing(*_: object, **__: object) -> None:
    pass
