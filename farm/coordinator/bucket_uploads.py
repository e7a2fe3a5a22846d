"""Queues the uploads of a build's results, keys, inputs and journal, and tells which have failed."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from farm.action import Action, Inputs, Result, digest_of
from farm.coordinator.graph import Step, Target
from farm.journal import Journal, Wait
from farm.services import Services
from farm.stats.record import BuildUsage
from farm.stats.stored import save_usage
from farm.store.bucket_writer import BucketWriter
from farm.store.evictions import Evictions
from farm.store.history import History
from farm.store.journals import save_ended
from farm.store.pack_notes import is_unsaved, waiting_key_packs
from farm.store.packs import pack_of
from farm.store.snapshot import Snapshot
from farm.store.upload_queue import Upload, UploadQueue
from farm.system.content import Content
from farm.system.retrying import tolerating
from farm.system.text import counted, listed
from farm.system.threads import TIDYING_SECONDS

# The results of a target that is still running wait no longer, since a container may be killed at any time.
MAX_WAIT_SECONDS = 300


class _Sent(NamedTuple):
    """What is kept of the action of a step that goes to a worker."""

    # By `opened_watched`.
    packs: tuple[str, str]
    inputs: str
    watched: tuple[str, ...]


@dataclass
class _Results:
    """What this build has for one pack."""

    target: Target
    results: dict[str, Result] = field(default_factory=dict)
    inputs: set[str] = field(default_factory=set)


class BucketUploads:
    def __init__(
        self,
        services: Services,
        writer: BucketWriter,
        build: str,
        snapshot: Snapshot,
        history: History,
        warn: Callable[[str], None],
    ) -> None:
        self._services, self._writer, self._build = services, writer, build
        self._tier, self._snapshot, self._history = services.tier, snapshot, history
        self._address = writer.store.backend.address
        self._queue = UploadQueue(lambda error: warn(f"Saving to {self._address} has failed. {error}"))
        self._sent: dict[Step, _Sent] = {}
        self._packs: dict[str, _Results] = {}
        # The packs with results that are not in the queue yet, each with the time of the first.
        self._unqueued: dict[str, float] = {}
        self._queued_inputs: set[str] = set()
        self._written: set[tuple[str, str]] = set()
        self._evictions = Evictions()
        self._warn, self._has_given_up = warn, False
        self._keys_sought_at = time.time()

    # For the build's loop

    def note_sent(self, step: Step, action: Action) -> None:
        packs = pack_of(action, opened_watched=False), pack_of(action, opened_watched=True)
        self._sent[step] = _Sent(packs, action.inputs, tuple(action.watched.values()))

    def note_outcome(self, step: Step, result: Result | None, key: str, key_pack: str | None) -> None:
        """`key` is the name under which the worker has cached the result, if it has."""
        if not (sent := self._sent.pop(step, None)):
            return
        step.record.pack = ""
        if result and key:
            self.note_result(step, sent.packs[result.opened_watched], key, result, sent.inputs)
        if self._services.is_remote:
            # Its workers save their keys, and have had the inputs through the bucket.
            return
        if key_pack:
            self._add_keys(key_pack, step.target.name)
        if not (result and step.needs.is_auxiliary):
            self._add_inputs(step, sent)

    def note_result(self, step: Step, pack: str, key: str, result: Result, inputs: str) -> None:
        if step.needs.is_auxiliary:
            pack = next((before.record.pack for before in step.after if before.record.pack), pack)
        step.record.pack = pack
        own = self._packs.setdefault(pack, _Results(step.target))
        own.results[key] = result
        own.inputs.add(inputs)
        self._unqueued.setdefault(pack, time.monotonic())

    def save_target(self, target: Target) -> None:
        for name in {step.record.pack for step in target.steps} & self._unqueued.keys():
            self._add_results(name)
        if self._services.is_remote:
            return
        name = digest_of(f"{self._build} {target.steps[0].record.number}".encode()) if target.steps else ""
        others = [step for step in target.steps if step.record.pack in ("", name) and step.record.worker]
        for step in others:
            step.record.pack = name
            if sent := self._sent.get(step):
                self._add_inputs(step, sent)
        if digests := [one for step in others for one in (step.record.log, step.record.action) if one]:
            save = partial(self._writer.save_files, name, digests, self._files, anew=True)
            self._queue.add(name, Upload(save, "the logs of", target.name))

    def tick(self) -> None:
        self._queue.retry_if_due()
        for name, since in list(self._unqueued.items()):
            if time.monotonic() > since + MAX_WAIT_SECONDS:
                self._add_results(name)
        if time.time() > self._keys_sought_at + MAX_WAIT_SECONDS:
            self._add_keys_of_running_kernels()
        evictions, bucket = self._services.caches.evictions, self._services.caches.sources.bucket
        if bucket and not self._evictions.includes(known := evictions.recorded):
            self._evictions, is_new = known, evictions.has_added
            save = partial(self._writer.save_evictions, known, bucket.last_evictions)
            self._queue.add("evictions", Upload(save, "this build's evictions", is_needed=lambda: is_new))

    def finish(
        self, unsettled: Iterable[Target], is_hurried: Callable[[], bool], say: Callable[[Wait], None]
    ) -> None:
        """Waits for all uploads. Those that have failed get one more try."""
        for target in unsettled:
            self.save_target(target)
        for name in list(self._unqueued):
            self._add_results(name)
        self._add_keys_of_running_kernels()
        self.tick()
        self._queue.try_again()
        try:
            self._wait(is_hurried, say)
            # Only of the targets whose packs were written or renewed.
            for name, entries in self._history.packed(list(self._written)).items():
                self._queue.add(
                    name, Upload(partial(self._writer.save_history, name, entries), "the history")
                )
            self._wait(is_hurried, say)
        finally:
            self._queue.drop_waiting()

    def save_journal(self, journal: Journal, usage: BuildUsage, *, is_hurried: bool) -> None:
        def save() -> None:
            save_usage(self._writer.store, usage)
            save_ended(self._writer.store, journal)

        self._queue.add("journal", Upload(save, "this build's journal"))
        try:
            self._wait(lambda: is_hurried, lambda _: None)
        finally:
            journal.build.not_saved = self.not_saved()

    def _wait(self, is_hurried: Callable[[], bool], say: Callable[[Wait], None]) -> None:
        """For as long as the bucket goes on answering."""
        began, has_told = time.monotonic(), False
        while not (self._has_given_up or self._queue.finish(min(TIDYING_SECONDS, self._patience))):
            silence = time.monotonic() - max(began, self._writer.bucket.answered_at or 0)
            if is_hurried():
                return
            if silence >= self._patience:
                self._has_given_up = True
                self._warn(f"{self._address} has not answered for {silence:.0f} s. Check the service.")
            elif not has_told:
                has_told = True
                uploads = counted(len(self._queue.unfinished), "upload")
                reason = f"Waiting for {uploads} to {self._address}."
                say(Wait(cause="upload", reason=reason, cure="Let them finish."))

    @property
    def _patience(self) -> float:
        """A bucket that has never answered is not waited for as one that has stopped is."""
        settings = self._services.settings
        return max(
            settings.cache_from_timeout, settings.bucket_grace if self._writer.bucket.answered_at else 0
        )

    def not_saved(self) -> list[str]:
        names: dict[str, set[str]] = defaultdict(set)
        for upload in self._queue.unfinished:
            if upload.is_needed():
                names[upload.kind].add(upload.name)
        return [f"{kind} {listed(sorted(own))}".strip() for kind, own in names.items()]

    def _add_results(self, name: str) -> None:
        del self._unqueued[name]
        own = self._packs[name]
        results, target = dict(own.results), own.target
        origins = list(own.inputs)
        save = partial(self._save_results, name, results, origins, (target.history_scope, target.name))
        is_needed = partial(is_unsaved, self._tier, name, {key: one.made_at for key, one in results.items()})
        self._queue.add(name, Upload(save, "the results of", target.name, is_needed))

    def _add_keys(self, name: str, target: str, *, is_old: bool = False) -> None:
        save = partial(self._writer.save_keys, self._tier, name, is_old=is_old)
        self._queue.add(
            name, Upload(save, "the tiling keys of", target, partial(is_unsaved, self._tier, name))
        )

    def _add_keys_of_running_kernels(self) -> None:
        """The embedded worker has noted them, and no outcome has named them."""
        since, self._keys_sought_at = self._keys_sought_at, time.time()
        if self._sent and not self._services.is_remote:
            with tolerating("The tiling keys of running kernels were not saved", self._warn):
                for name in waiting_key_packs(self._tier, since):
                    self._add_keys(name, "unfinished kernels")

    def _add_inputs(self, step: Step, sent: _Sent) -> None:
        """They are only for `farm repro`."""
        for name in {sent.inputs, *sent.watched} - self._queued_inputs:
            self._queued_inputs.add(name)
            save = (
                partial(self._save_inputs, name, anew=step.cache == "refresh")
                if name == sent.inputs
                else partial(self._writer.save_loose_files, [name], self._files)
            )
            self._queue.add(name, Upload(save, "the inputs of", step.target.name))

    # For the queue's threads

    def _save_results(
        self, name: str, results: dict[str, Result], origins: Sequence[str], target: tuple[str, str]
    ) -> None:
        def files(digests: Sequence[str]) -> Iterator[tuple[str, Content | None]]:
            if self._services.is_remote:
                # Publishing has fetched only those of the workers' files that the folder lacked.
                lacking = self._tier.missing(blob for result in results.values() for blob in result.blobs)
                self._tier.copy_from(self._writer.store, "blobs", list(lacking))
            return self._files(digests)

        saved = self._writer.save_results(self._tier, name, results, files, origins)
        if saved.has_written or saved.was_old:
            self._written.add(target)
        for key_pack in {result.key_pack for result in results.values() if result.key_pack}:
            if saved.has_written or saved.was_old or is_unsaved(self._tier, key_pack):
                self._add_keys(key_pack, target[1], is_old=saved.was_old)

    def _save_inputs(self, name: str, *, anew: bool) -> None:
        inputs = Inputs.model_validate_json(self._snapshot.read(name))
        digests = list({name, *(file.digest for file in inputs.files.values())})
        self._writer.save_files(name, digests, self._files, anew=anew)

    def _files(self, digests: Sequence[str]) -> Iterator[tuple[str, Content | None]]:
        stored = [digest for digest in digests if digest not in self._snapshot]
        yield from zip(stored, self._tier.contents("blobs", stored), strict=True)
        yield from ((one, self._snapshot.content(one)) for one in set(digests).difference(stored))
