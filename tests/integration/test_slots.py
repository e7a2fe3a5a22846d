import threading

from farm.board.board import Board
from farm.settings import Settings
from farm.system.redis_client import RedisClient
from tests.harness import wait_for
from workers.capacity import Capacity
from workers.slots import Slots


def test_while_claims_are_slow_surplus_wake_ups_return_at_once(site):
    server = site.redis()
    board = Board(RedisClient(server.url, retry_seconds=5), lease=10)
    slots = Slots("a", board, None, Capacity(Settings(slots=2)), lambda: None, print)
    slots.accepting = True
    tasks = [
        threading.Thread(target=slots.wake, kwargs={"beside_slots": False}, daemon=True) for _ in range(20)
    ]
    server.client.client_pause(60_000)
    for task in tasks:
        task.start()
    # Queued behind each other's time-outs, twenty would take over a minute.
    wait_for(lambda: sum(task.is_alive() for task in tasks) <= 2, patience=30)
