"""Made-up records of a farm's builds, for its statistics."""

import hashlib
import random
import time

from farm.stats.record import BuildUsage, OperatorUse, Part, WaitedSeconds

DAY = 86400
REPOSITORIES, SOCS = ("ops-math", "ops-nn", "ops-cv", "ops-transformer"), ("ascend910b", "ascend950")
USERS = ["ci"] * 20 + [f"user{number}" for number in range(20)]


def made_up_builds(days, builds_per_day, operators, seed=0):
    """A night with two toolkits, and developers' builds of a few operators. Each day, 3% of them change."""
    chance, today = random.Random(seed), time.time() // DAY * DAY
    names = [f"Operator{number}" for number in range(operators)]
    sizes = {(repository, name): chance.lognormvariate(4, 1) for repository in REPOSITORIES for name in names}

    def part(repository, soc, started, listed, compiled, cell=""):
        rows = [
            OperatorUse(name, size * (name in compiled), 12, size, int(size / 5), int(size * 9000))
            for name in listed
            for size in [round(sizes[repository, name], 1)]
        ]
        used = sum(row.slot_seconds for row in rows)
        saved = sum(row.compile_seconds for row in rows) - used if cell else chance.randrange(300)
        commit = hashlib.sha1(f"{repository} {started}".encode()).hexdigest()
        where = {
            "repository": repository,
            "soc": soc,
            "cell": cell,
            "commit": commit,
            "toolkit": "9.1.0-8b37a73f",
        }
        return Part(**where, slot_seconds=used, saved_seconds=saved, operators=rows)

    def build(started, user, parts):
        hour = time.gmtime(started).tm_hour
        waits = {
            hour: WaitedSeconds(
                chance.random() < 0.01, chance.randrange(40) * (8 < hour < 12), chance.randrange(30)
            )
        }
        name = time.strftime(f"%Y%m%d-%H%M%S-{chance.randrange(1 << 24):06x}", time.gmtime(started))
        command = "nightly" if parts[1:] else "submit"
        return BuildUsage(
            id=name,
            command=command,
            user=user,
            state="built",
            started=started,
            seconds=60,
            waits=waits,
            parts=parts,
        )

    for day in range(1 - days, 1):
        changed, night = set(chance.sample(names, max(1, operators * 3 // 100))), today + day * DAY + 1
        sizes |= {
            (r, name): sizes[r, name] * chance.uniform(0.9, 1.15)
            for r in REPOSITORIES
            for name in sorted(changed)
        }
        cells = [
            (r, soc, f"{r}@{toolkit}:{soc}")
            for r in REPOSITORIES
            for soc in SOCS
            for toolkit in ("9.1", "9.2")
        ]
        yield build(night, "farm", [part(r, soc, night, names, changed, cell) for r, soc, cell in cells])
        for started in sorted(
            night + int(chance.triangular(1, DAY - 2, DAY / 2.4)) for _ in range(builds_per_day - 1)
        ):
            own = chance.sample(names, 3)
            parts = [part(chance.choice(REPOSITORIES), chance.choice(SOCS), started, own, own)]
            yield build(started, chance.choice(USERS), parts)
