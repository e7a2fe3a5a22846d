"""Checks the workers of a farm, and whether they can serve this host."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from farm.action import without_host_headers
from farm.board.messages import ISOLATED, PROTOCOL, WorkerInfo
from farm.cann.compiler.toolkit import Toolkit
from farm.cann.output.lists import RULES_VERSION
from farm.doctor.findings import CheckResult, ok, problem, warning
from farm.kernels.toolkit_choice import with_most_slots
from farm.services import Services
from farm.system.text import counted, listed


def check_workers(services: Services, socs: Sequence[str], own: Toolkit | None) -> Iterator[CheckResult]:
    workers = services.board.workers()
    for worker in workers:
        yield _worker(worker)
        if worker.not_isolated:
            yield warning(
                "worker.isolation", f"{worker.name} does not isolate steps, since {worker.not_isolated}", ""
            )
        for text in worker.unserved_texts:
            fix = "If no installer is running, run `farm doctor` on that host."
            yield warning("worker.toolkit", f"{worker.name} {text}", fix)
    ready = [worker for worker in workers if _can_compile(worker)]
    if not ready:
        text = "no worker can compile" if workers else "no worker is connected"
        yield problem("workers", text, "Run `farm worker --soc SOC` on a host that has the toolkit.")
        return
    yield _toolkits(ready, own, services.settings.toolkit)
    yield from _splits(ready)
    matching = [worker for worker in ready if own and without_host_headers(own.id) in _releases([worker])]
    for soc in socs:
        if slots := sum(worker.slots for worker in matching or ready if soc in worker.tagged("soc")):
            yield ok("workers.soc", f"{counted(slots, 'slot')} for {soc}")
        else:
            yield problem("workers.soc", f"no suitable worker has {soc}", f"Add {soc} to a worker's --soc.")


def _releases(workers: Sequence[WorkerInfo]) -> list[str]:
    """Their toolkits, whatever headers the hosts have."""
    return sorted({without_host_headers(toolkit) for worker in workers for toolkit in worker.toolkits})


def _splits(workers: Sequence[WorkerInfo]) -> Iterator[CheckResult]:
    socs = sorted({soc for worker in workers for soc in worker.tagged("soc")})
    for soc, release in itertools.product(socs, _releases(workers)):
        able, names = [worker for worker in workers if soc in worker.tagged("soc")], defaultdict(list)
        for worker in able:
            for toolkit in (one for one in worker.toolkits if without_host_headers(one) == release):
                names[toolkit].append(worker.name)
        if len(names) > 1:
            lines = [f"{toolkit} on {listed(names[toolkit])}" for toolkit in sorted(names)]
            chosen = with_most_slots(list(names), able)
            text = f"the hosts' C++ headers differ, so for {soc} builds use only the workers of {chosen}"
            fix = (
                "Give the hosts the same g++ and libc packages. If you know that the difference changes no "
                "kernel, set FARM_IGNORE_HOST_HEADERS=true on all of them."
            )
            yield warning("workers.host-headers", "\n".join([text, *lines]), fix)


def _can_compile(worker: WorkerInfo) -> bool:
    sound = set(worker.toolkits) - worker.quarantines.keys()
    equipped = worker.tagged("soc") and sound and RULES_VERSION in worker.tagged("rules")
    return bool(equipped) and not worker.paused


def _worker(worker: WorkerInfo) -> CheckResult:
    upgrade = "Install the same release of farm there and here."
    if worker.protocol != PROTOCOL:
        return warning("worker", f"{worker.name} speaks protocol {worker.protocol}, not {PROTOCOL}", upgrade)
    socs, toolkit = (",".join(names) or "none" for names in (worker.tagged("soc"), worker.toolkits))
    text = f"{worker.name}: {counted(worker.slots, 'slot')}, {worker.arch}, soc {socs}, toolkit {toolkit}"
    text += ", isolated" if ISOLATED in worker.tags else ", not isolated"
    if RULES_VERSION not in worker.tagged("rules"):
        return warning("worker", f"{text}; its farm {worker.version} writes lists by other rules", upgrade)
    if worker.trouble:
        fix = f"Fix the cause, or run `farm resume {worker.name}` if it is drained or quarantined."
        return warning("worker", f"{text}; {worker.trouble}", fix)
    if worker.tagged("soc") and not worker.tagged("toolkit"):
        return warning("worker", text, "Give it FARM_TOOLKIT_ENV, the path of the toolkit's set_env.sh.")
    return ok("worker", text)


def _toolkits(ready: Sequence[WorkerInfo], own: Toolkit | None, wanted: str | None) -> CheckResult:
    check = "workers.toolkit"
    offered, mine = _releases(ready), own and without_host_headers(own.id)
    text = f"the workers offer {', '.join(offered)}"
    compare = "Compare the toolkit.parts that `farm doctor` prints on each host, and make them equal"
    if mine in offered:
        if others := [worker.name for worker in ready if mine not in _releases([worker])]:
            return warning(check, f"{text}; {', '.join(others)} cannot serve this host", f"{compare}.")
        return ok(check, "every worker has this host's toolkit")
    if wanted:
        return ok(check, f"{text}; the toolkit setting asks for {wanted}")
    if own:
        return problem(check, f"{text}, and this host has {mine}", f"{compare}, or set FARM_TOOLKIT.")
    if len(offered) > 1:
        return warning(check, f"{text}, so a build from here must choose", "Set FARM_TOOLKIT to one of them.")
    return ok(check, text)
