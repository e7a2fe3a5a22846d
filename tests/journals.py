"""Made-up journals, for the views of builds that are too large or too odd to run."""

import random
import time

from farm.journal import BuildRecord, Journal, StepRecord
from farm.services import Services
from farm.settings import Settings


def journal_of(*steps, **fields):
    """Each step is given by the fields in which it differs from a built kernel."""
    now = time.time()
    usual = {"id": "20260101-000000-abcdef", "command": "submit", "title": "ops", "owner": "ci@host"}
    usual |= {"priority": "interactive", "started": now - 100, "updated": now, "state": "built"}
    journal = Journal(BuildRecord(**usual | fields))
    for number, step in enumerate(steps):
        kernel = {"kind": "compile", "name": f"K{number}", "target": "Op", "scope": "soc", "state": "built"}
        journal.steps[number] = StepRecord(number=number, **kernel | step)
    journal.build.counts = journal.count()
    return journal


def large_journal(kernels=20_000, hosts=8, slots=32, seed=1):
    """A thousand operators, of which one in a hundred fails."""
    chance, started = random.Random(seed), time.time() - 4000
    free = {(f"host-{host}", slot): started for host in range(hosts) for slot in range(slots)}
    steps = []
    for number in range(kernels):
        operator, seconds = number * 1000 // kernels, chance.expovariate(1 / 30)
        worker, slot = place = min(free, key=free.get)
        step = {"name": f"Op{operator}_{chance.getrandbits(128):032x}", "target": f"Op{operator}"}
        step |= {"worker": worker, "slot": slot, "started": free[place], "seconds": seconds}
        step |= {
            "reason": f"op{operator}.cpp changed",
            "memory": 1 << 28,
            "log": "0" * 64,
            "action": "0" * 64,
        }
        if operator % 100 == 50:
            step |= {"state": "failed", "message": "error", "diagnostics": f"op{operator}.cpp:1:1: error: no"}
        steps.append(step)
        free[place] += seconds + 0.02
    return journal_of(*steps, started=started, updated=max(free.values()), state="failed")


def journals_of(site):
    return Services(Settings(home=site.env["FARM_HOME"])).journals
