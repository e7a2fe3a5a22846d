"""Checks what a build relies on beyond this host's toolkit: the store and the workers."""

import secrets
from collections.abc import Iterator, Sequence
from pathlib import Path

from farm.board.messages import PROTOCOL, WorkerInfo
from farm.cann.compiler.toolkit import Toolkit
from farm.cann.output.lists import RULES_VERSION
from farm.doctor.findings import Finding, ok, problem, warning
from farm.doctor.host import check_disk
from farm.report.formatting import counted
from farm.services import Services


def check_store(services: Services) -> Iterator[Finding]:
    store, settings = services.store, services.settings
    (digest,) = store.put(secrets.token_bytes(1024))
    store.get(digest)
    store.backend.remove("blobs", [digest])
    is_folder = "://" not in settings.store_place
    shared = "; every worker must see this same folder" if is_folder and services.is_remote else ""
    yield ok("store", f"wrote, read and removed a file in {store.backend.address}{shared}")
    if is_folder:
        yield check_disk("store.disk", Path(settings.store_place), settings, "FARM_STORE")


def check_workers(services: Services, socs: Sequence[str], own: Toolkit | None) -> Iterator[Finding]:
    workers = services.board.workers()
    yield from map(_worker, workers)
    ready = [worker for worker in workers if _can_compile(worker)]
    if not ready:
        text = "no worker can compile" if workers else "no worker is connected"
        yield problem("workers", text, "Run `farm worker --soc SOC` on a host that has the toolkit.")
        return
    yield _toolkits(ready, own, services.settings.toolkit)
    matching = [worker for worker in ready if own and own.id in worker.tagged("toolkit")]
    for soc in socs:
        if slots := sum(worker.slots for worker in matching or ready if soc in worker.tagged("soc")):
            yield ok("workers.soc", f"{counted(slots, 'slot')} for {soc}")
        else:
            yield problem("workers.soc", f"no suitable worker has {soc}", f"Add {soc} to a worker's --soc.")


def _can_compile(worker: WorkerInfo) -> bool:
    equipped = worker.tagged("soc") and worker.tagged("toolkit") and RULES_VERSION in worker.tagged("rules")
    return bool(equipped) and not worker.paused


def _worker(worker: WorkerInfo) -> Finding:
    upgrade = "Install the same release of farm there and here."
    if worker.protocol != PROTOCOL:
        return warning("worker", f"{worker.name} speaks protocol {worker.protocol}, not {PROTOCOL}", upgrade)
    socs, toolkit = (",".join(worker.tagged(tag)) or "none" for tag in ("soc", "toolkit"))
    text = f"{worker.name}: {counted(worker.slots, 'slot')}, {worker.arch}, soc {socs}, toolkit {toolkit}"
    if RULES_VERSION not in worker.tagged("rules"):
        return warning("worker", f"{text}; its farm {worker.version} writes lists by other rules", upgrade)
    if worker.paused:
        fix = f"Mend the cause, or run `farm resume {worker.name}` if it is drained or quarantined."
        return warning("worker", f"{text}; {worker.paused}", fix)
    if worker.tagged("soc") and not worker.tagged("toolkit"):
        return warning("worker", text, "Give it FARM_TOOLKIT_ENV, the path of the toolkit's set_env.sh.")
    return ok("worker", text)


def _toolkits(ready: Sequence[WorkerInfo], own: Toolkit | None, wanted: str | None) -> Finding:
    check = "workers.toolkit"
    offered = sorted({toolkit for worker in ready for toolkit in worker.tagged("toolkit")})
    text = f"the workers offer {', '.join(offered)}"
    compare = "Compare the toolkit.parts that `farm doctor` prints on each host, and make them equal"
    if own and own.id in offered:
        if others := [worker.name for worker in ready if own.id not in worker.tagged("toolkit")]:
            return warning(check, f"{text}; {', '.join(others)} cannot serve this host", f"{compare}.")
        return ok(check, "every worker has this host's toolkit")
    if wanted:
        return ok(check, f"{text}; the toolkit setting asks for {wanted}")
    if own:
        return problem(check, f"{text}, and this host has {own.id}", f"{compare}, or set FARM_TOOLKIT.")
    if len(offered) > 1:
        return warning(check, f"{text}, so a build from here must choose", "Set FARM_TOOLKIT to one of them.")
    return ok(check, text)
