"""Turns one `[[job]]` into its jobs: one for each combination of its matrix and its `each` files."""

import glob
import itertools
import math
import posixpath
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath

from farm.action import DEVICE, SANDBOX
from farm.board.messages import CANN_LABEL
from farm.errors import suggestion
from farm.jobs.inputs import BadPattern, InputFinder
from farm.jobs.job import Job
from farm.jobs.schema import BUILT_IN, JobFileError, JobTable, checked_label, substitute
from farm.publish.job_output import LOG_FOLDER

MAX_JOBS = 5000
# Leaves room in a file name for a host and an extension.
MAX_NAME_BYTES = 140

Values = Mapping[str, str]


def expand(table: JobTable, file: Path, finder: InputFinder, room: int) -> Iterator[Job]:
    """`room` is how many more jobs the file may have. Each job's `after` still holds patterns."""
    axes = [[{name: value} for value in values] for name, values in table.matrix.items()]
    if table.each is not None:
        axes.append([_file_values(path) for path in _each(table, finder)])
    if math.prod(map(len, axes)) > room:
        key = "matrix" if table.matrix else "each" if table.each else "name"
        raise JobFileError(
            table.name, key, f"the file makes more than {MAX_JOBS:,} jobs, the limit. Split it."
        )
    for chosen in itertools.product(*axes):
        values = {name: value for part in chosen for name, value in part.items()}
        yield _Filler(table, values).job(file, finder)


def _each(table: JobTable, finder: InputFinder) -> list[str]:
    # A pattern that has a placeholder gets its value only with each job.
    exclude = [_inside(table.name, "exclude", text) or "**" for text in table.exclude if "{" not in text]
    try:
        return finder.each(_inside(table.name, "each", table.each or "") or "*", exclude)
    except BadPattern as error:
        raise JobFileError(table.name, "each", str(error)) from None


def _file_values(path: str) -> dict[str, str]:
    return {"file": path, "dir": str(PurePosixPath(path).parent), "stem": PurePosixPath(path).stem}


class _Filler:
    """Fills one set of values into a table. A value is escaped to suit the key that it lands in."""

    def __init__(self, table: JobTable, values: Values) -> None:
        self._table = table
        self._values = {**values, **({"cores": str(table.cores)} if table.cores else {})}

    def job(self, file: Path, finder: InputFinder) -> Job:
        table = self._table
        on_worker = {"sandbox": SANDBOX, **({"device": DEVICE} if table.devices else {})}
        cwd = _inside(table.name, "cwd", self._fill("cwd", table.cwd))
        return Job(
            name=self._name(),
            file=file,
            command=self._command("command", table.command, cwd, on_worker),
            inputs=self._inputs(finder, cwd),
            outputs=self._patterns("outputs", table.outputs),
            env={name: self._fill(f"env.{name}", text, more=on_worker) for name, text in table.env.items()},
            cwd=cwd or None,
            requires=self._requires(),
            toolkit=self._fill("toolkit", table.toolkit or "") or None,
            optional=table.optional,
            cores=table.cores,
            devices=table.devices,
            memory=table.memory,
            timeout=table.timeout,
            cache=table.cache,
            fingerprint=self._command("fingerprint", table.fingerprint, cwd, {"sandbox": SANDBOX}),
            on_every_host=table.on == "every-host",
            after=tuple(self._fill("after", text, lambda v: glob.escape(_flat(v))) for text in table.after),
            when=table.when,
            collect=self._collect(),
        )

    def _name(self) -> str:
        name = self._fill("name", self._table.name, _flat)
        is_plain = name.isprintable() and "/" not in name and name[:1] not in ("", ".") and name != LOG_FOLDER
        if not is_plain or len(name.encode()) > MAX_NAME_BYTES:
            raise JobFileError(
                self._table.name,
                "name",
                f"{name!r} cannot name its output folder. Use up to {MAX_NAME_BYTES} bytes of printable "
                f"text with no '/' and no leading '.', other than {LOG_FOLDER}.",
            )
        return name

    def _requires(self) -> tuple[str, ...]:
        labels = [*self._table.requires, *([CANN_LABEL] if self._table.toolkit else [])]
        try:
            return tuple(sorted({checked_label(self._fill("requires", text)) for text in labels}))
        except ValueError as error:
            raise JobFileError(self._table.name, "requires", f"{error}.") from None

    def _collect(self) -> str | None:
        table = self._table
        if table.collect is not None and not table.after:
            raise JobFileError(
                table.name, "collect", "it collects from the jobs in `after`. Name them there."
            )
        return (
            None
            if table.collect is None
            else _inside(table.name, "collect", self._fill("collect", table.collect)) or "."
        )

    def _command(self, key: str, words: Sequence[str], cwd: str, more: Values) -> tuple[str, ...]:
        def fill(word: str) -> str:
            text = self._fill(key, word, more=more)
            # With "./", a file is found from any cwd, and is taken neither for a flag nor for a name on PATH.
            return f"./{posixpath.relpath(f'/{text}', f'/{cwd}')}" if word == "{file}" else text

        return tuple(map(fill, words))

    def _inputs(self, finder: InputFinder, cwd: str) -> tuple[str, ...]:
        own = ["{file}"] if self._table.each is not None else []
        try:
            files = finder.inputs(
                self._patterns("inputs", [*self._table.inputs, *own]),
                self._patterns("exclude", self._table.exclude),
            )
        except BadPattern as error:
            raise JobFileError(self._table.name, "inputs", str(error)) from None
        if cwd and cwd in files:
            raise JobFileError(self._table.name, "cwd", f"{cwd!r} is a file. Name a folder, such as its own.")
        return files

    def _patterns(self, key: str, templates: Sequence[str]) -> tuple[str, ...]:
        patterns = (self._fill(key, template, glob.escape) for template in templates)
        return tuple(_inside(self._table.name, key, pattern) or "**" for pattern in patterns)

    def _fill(
        self, key: str, text: str, escape: Callable[[str], str] = str, more: Mapping[str, str] = {}
    ) -> str:
        values = {name: escape(value) for name, value in self._values.items()} | dict(more)
        try:
            return substitute(text, values)
        except KeyError as error:
            raise JobFileError(self._table.name, key, _unknown(error.args[0], key, values)) from None


def _unknown(name: str, key: str, known: Values) -> str:
    if name in BUILT_IN:
        return f"{{{name}}} needs {BUILT_IN[name]}."
    other = (
        "write * to wait for every value" if key == "after" else f"write {{{{{name}}}}} to keep the braces"
    )
    return f"unknown placeholder {{{name}}}.{suggestion(name, known)} Add it to the matrix, or {other}."


def _flat(value: str) -> str:
    return value.replace("/", "-")


def _inside(job: str, key: str, path: str) -> str:
    """The path without needless dots and slashes, which leaves nothing of the folder itself."""
    parts = [part for part in path.split("/") if part not in ("", ".")]
    if not path:
        raise JobFileError(job, key, "a path is empty. Write '.' for the job file's folder.")
    if path.startswith("/") or ".." in parts:
        fix = "Use a relative path without '..'; if need be, move the job file up."
        raise JobFileError(job, key, f"{path!r} leaves the job file's folder. {fix}")
    return "/".join(parts)
