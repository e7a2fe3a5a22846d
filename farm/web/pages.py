"""The pages: the farm at a glance, a build's report, its steps and their logs."""

import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any, Generic, TypeVar
from urllib.parse import urlencode

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response

from farm.board.messages import describe_needs
from farm.errors import FarmError
from farm.journal import UNSUCCESSFUL, Journal, StepRecord
from farm.logs.reader import LogReader
from farm.publish.run_manifest import read_manifest
from farm.report.analysis import seconds_spent
from farm.report.formatting import ending_of
from farm.report.html import report_facts, templates
from farm.report.markup import Links
from farm.report.step_logs import containing, why_no_log
from farm.report.tables import describe_holder, describe_last_seen, worker_state
from farm.status import FarmStatus, Roster
from farm.store.journals import RUN_NAME
from farm.web.stats import stats_facts

T = TypeVar("T")
BUILDS_PER_PAGE = 25
STEPS_PER_PAGE = 200
JOURNALS_KEPT = 4
STEP_FILTERS = ("name", "target", "scope", "state", "order")


class NoSuchStep(HTTPException):
    def __init__(self, message: str, link: str) -> None:
        super().__init__(404, message)
        self.link = link


@dataclass
class Page(Generic[T]):
    """The part of a long list that a request asks for."""

    items: Sequence[T]
    first: int
    total: int
    previous: str | None
    next: str | None


def paged(request: Request, items: Sequence[T], size: int) -> Page[T]:
    asked, last = request.query_params.get("page", "1"), max(1, -(-len(items) // size))
    if not asked.isdecimal() or len(asked) > 9:
        raise HTTPException(400, f"The page must be a number from 1 to {last}.")
    number = min(max(int(asked), 1), last)

    def link(other: int) -> str | None:
        return f"?{urlencode({**request.query_params, 'page': other})}" if 1 <= other <= last else None

    start = (number - 1) * size
    return Page(items[start : start + size], start + 1, len(items), link(number - 1), link(number + 1))


class Pages:
    def __init__(self, farm_status: FarmStatus) -> None:
        self._status = farm_status
        self._templates = templates("farm.web")
        self._templates.filters.update(
            needs=describe_needs,
            worker_state=worker_state,
            describe_holder=describe_holder,
            describe_last_seen=describe_last_seen,
        )
        self._journals: dict[str, Journal] = {}
        self._lock = threading.Lock()

    def overview(self, request: Request) -> Response:
        running = self._status.journals.running()
        live = {build.id for build in running}
        ended = [build for build in self._status.journals.ids() if build not in live]
        page = paged(request, ended, BUILDS_PER_PAGE)
        past = filter(None, self._status.journals.records(page.items))
        try:
            roster, trouble = self._status.roster(), ""
        except FarmError as error:
            roster, trouble = Roster([], [], []), str(error)
        facts = {"running": running, "past": sorted(past, key=lambda build: -build.started), "page": page}
        no_workers = self._status.why_no_workers
        return self._render("overview", roster=roster, trouble=trouble, no_workers=no_workers, **facts)

    def build(self, request: Request) -> Response:
        journal = self._journal(request)
        link = _link(journal)
        facts = report_facts(journal, Links(journal, pages=link, run=f"{link}/runs/{{}}"))
        return self._render("live_build", link=link, address=link, **facts)

    def run(self, request: Request) -> Response:
        """Leads to another run of a night's own archive, since several archives can have one of that name."""
        build, name = self._journal(request).build, request.path_params["run"]
        if not (build.run and RUN_NAME.fullmatch(name)):
            raise HTTPException(404)
        manifest = read_manifest(Path(build.run).parent / name)
        return RedirectResponse(f"/builds/{manifest.build if manifest else name}")

    def step_by_name(self, request: Request) -> Response:
        """For a worker's slots, which know no numbers. Two SOCs can have a kernel of one name."""
        journal, asked = self._journal(request), request.query_params
        steps = [step for step in journal.steps.values() if step.name == asked.get("name")]
        if not steps:
            raise NoSuchStep(
                f"Build {journal.build.id} has no step {asked.get('name', '')!r}.", _link(journal)
            )
        step = max(steps, key=lambda step: (step.state == "running", step.worker == asked.get("worker")))
        return RedirectResponse(f"{_link(journal)}/steps/{step.number}")

    def steps(self, request: Request) -> Response:
        journal = self._journal(request)
        asked = {key: request.query_params.get(key, "").strip() for key in STEP_FILTERS}
        chosen = [
            step
            for step in (containing(journal.work, asked["name"]) if asked["name"] else journal.work)
            if asked["state"] in ("", step.state, ending_of(step))
            and asked["target"] in ("", step.target)
            and asked["scope"] in ("", step.scope)
        ]
        if asked["order"] == "time":
            chosen.sort(key=lambda step: -seconds_spent(step, journal.build.updated))
        else:
            chosen.sort(key=lambda step: step.state not in UNSUCCESSFUL and not step.stopped)
        counts = {"total": len(journal.work), "found": Counter(step.state for step in chosen)}
        page = paged(request, chosen, STEPS_PER_PAGE)
        return self._render("steps", page=page, **_place(journal, "/steps"), **asked, **counts)

    def step(self, request: Request) -> Response:
        journal, step, text = self._step_and_log(request)
        rest = journal.rest_of_reason(step.reason)
        place = _place(journal, f"/steps/{step.number}")
        return self._render(
            "step", step=step, text=text, why_no_log=why_no_log(step), rest_of_reason=rest, **place
        )

    def log(self, request: Request) -> Response:
        _, step, text = self._step_and_log(request)
        return PlainTextResponse(why_no_log(step), 404) if text is None else PlainTextResponse(text)

    def stats(self, request: Request) -> Response:
        return self._render("stats", **stats_facts(self._status, request.query_params))

    def help(self, _: Request) -> Response:
        return self._render("help", store=self._status.journals.address, is_remote=self._status.is_remote)

    def script(self, _: Request) -> Response:
        return Response(self._templates.get_template("refresh.js").render(), media_type="text/javascript")

    def problem(self, status: int, message: str, link: str | None = None) -> Response:
        return self._render("problem", status, heading=HTTPStatus(status).phrase, message=message, link=link)

    def _step_and_log(self, request: Request) -> tuple[Journal, StepRecord, str | None]:
        journal, number = self._journal(request), request.path_params["number"]
        if not (step := journal.steps.get(number)):
            raise NoSuchStep(f"Build {journal.build.id} has no step {number}.", _link(journal))
        ((_, text),) = LogReader(self._status).texts(journal.build, [step])
        return journal, step, text

    def _render(self, template: str, status: int = 200, /, **facts: Any) -> Response:
        return HTMLResponse(
            self._templates.get_template(f"{template}.html").render(facts, status=status), status
        )

    def _journal(self, request: Request) -> Journal:
        """A running build is read from where the last request stopped, and a finished one only once."""
        journal = self._status.find(request.path_params["build"], self._journals)
        with self._lock:
            others = [pair for pair in self._journals.items() if pair[0] != journal.build.id]
            self._journals = dict([*others, (journal.build.id, journal)][-JOURNALS_KEPT:])
        return journal


def _link(journal: Journal) -> str:
    return f"/builds/{journal.build.id}"


def _place(journal: Journal, path: str) -> dict[str, Any]:
    """What each page under a build's own needs."""
    return {"build": journal.build, "link": _link(journal), "address": _link(journal) + path}
