"""All that the compiles of one operator script can read from the tree, laid out for a sandbox."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from farm.action import SANDBOX, Inputs, digest_of
from farm.cann.inputs.closure import Closure, Headers
from farm.cann.inputs.includes import Form, Include
from farm.cann.inputs.paths import Place, entrance, path_within
from farm.cann.inputs.script import UNKNOWN, Script, read_script
from farm.cann.tree import Tree
from farm.errors import InputError
from farm.store.snapshot import Snapshot

# Scripts name the toolkit's default place even where it is installed elsewhere.
DEFAULT_TOOLKIT_FOLDER = "/usr/local/Ascend"
ASCENDC = "../ascendc"
COMMON_FOLDERS = ("common", "common/tensor_api", "common/tensor_api/include")
PACKED_SOURCES = "../../ascendc_impl.dat"


@dataclass(frozen=True)
class Sources:
    script: str
    inputs: Inputs
    texts: dict[str, str]

    @property
    def digest(self) -> str:
        return digest_of(self.inputs.encode())


@dataclass
class _Options:
    """A script's include options, as places."""

    folders: list[Place] = field(default_factory=list)
    forced_files: list[Place] = field(default_factory=list)
    forced_names: list[str] = field(default_factory=list)
    # Absolute prefixes in the script, and what the sandbox's copy must say instead.
    rewrites: dict[str, str] = field(default_factory=dict)
    understood: bool = True


def mounts(tree: Tree, extra_inputs: Sequence[Path]) -> dict[str, Path]:
    """The folders of this host that a sandbox's sources come from, by their places in it."""
    return {"": tree.root} | {f"extra/{number}": path for number, path in enumerate(extra_inputs)}


class SourceScanner:
    def __init__(
        self,
        tree: Tree,
        snapshot: Snapshot,
        extra_inputs: Sequence[Path] = (),
        toolkit_home: Path | None = None,
    ) -> None:
        self._tree = tree
        self._snapshot = snapshot
        self._mounts = mounts(tree, extra_inputs)
        toolkits = [DEFAULT_TOOLKIT_FOLDER, *([str(toolkit_home)] if toolkit_home else [])]
        self._headers = Headers(snapshot, toolkits)
        self._folder = cache(Place.folder)
        self._scanned: dict[Path, Sources] = {}

    def sources(self, script: Path) -> Sources:
        if script not in self._scanned:
            try:
                self._scanned[script] = self._scan(script)
            except OSError as error:
                raise InputError(f"Cannot read {error.filename}: {error.strerror}. Fix its mode.") from error
        return self._scanned[script]

    def _scan(self, path: Path) -> Sources:
        inside = path_within(path, self._tree.root)
        if inside is None:
            raise InputError(f"The script {path} is outside the tree {self._tree.root}. Name its own tree.")
        # A script finds its sources from where it really lies.
        place = Place(inside, os.path.realpath(path))
        data = self._snapshot.read(self._headers.file(place.host).digest)
        script = read_script(data, inside)
        options = self._locate_options(script, place)
        closure = Closure(self._headers)
        self._gather(closure, script, place, options)
        if os.path.basename(PACKED_SOURCES).encode() in data and (
            packed := place.parent.file(PACKED_SOURCES)
        ):
            closure.add_file(packed)
        closure.add_file(place)
        inputs = closure.inputs()
        if not options.rewrites:
            return Sources(inside, inputs, {})
        del inputs.files[inside]
        return Sources(inside, inputs, {inside: _rewritten(path, data, options.rewrites)})

    def _gather(self, closure: Closure, script: Script, place: Place, options: _Options) -> None:
        home = place.parent
        common = [folder for name in COMMON_FOLDERS if (folder := self._folder(home, f"{ASCENDC}/{name}"))]
        standard = {folder.inside for folder in common}
        others = tuple(folder for folder in options.folders if folder.inside not in standard)
        mains = _main_sources(script, place)
        for main in mains:
            # The real compiler does not look beside the main source, but an older or a simulated one may.
            search = (main.parent, *common, *others)
            named = (Include(Form.ANGLED, name) for name in options.forced_names)
            forced = [found for include in named for found in self._headers.resolve(include, place, search)]
            closure.add_reachable([main, *options.forced_files, *forced], search)
        if mains and options.understood and not closure.has_computed_include:
            return
        everything = [home.folder(ASCENDC), *others, None if mains else home]
        anywhere = (*(main.parent for main in mains), *common, *others)
        closure.add_reachable(options.forced_files, anywhere)
        if closure.has_computed_include:
            for folder in closure.add_computed(script.defined_names, anywhere):
                if not f"{place.inside}/".startswith(f"{folder.inside}/".lstrip("/")):
                    everything.append(folder)
                else:
                    # Below this folder lies all of the build, so only its own files are taken.
                    closure.add_reachable(
                        filter(None, map(folder.file, sorted(os.listdir(folder.host)))), anywhere
                    )
        closure.add_whole(filter(None, everything), anywhere)

    def _locate_options(self, script: Script, place: Place) -> _Options:
        options = _Options()
        for option, path in script.unfollowed:
            if not self._is_the_hosts(path):
                raise _unfollowed(place, option)
        for path in script.include_folders + script.forced_includes:
            forced = path in script.forced_includes
            if self._is_the_hosts(path):
                continue
            if UNKNOWN in path or not path.startswith(("/", SANDBOX)):
                if forced and path and UNKNOWN not in path:
                    options.forced_names.append(path)
                else:
                    options.understood = False
                continue
            start, way = self._start_of(path, place, options)
            if found := start.file(way) if forced else start.folder(way):
                (options.forced_files if forced else options.folders).append(found)
            elif start.file(way):
                raise _unfollowed(place, f"-I{path}, a header map")
        return options

    def _is_the_hosts(self, path: str) -> bool:
        return path.startswith(UNKNOWN) or (path.startswith("/") and self._headers.on_every_host(path))

    def _start_of(self, path: str, script: Place, options: _Options) -> tuple[Place, str]:
        """A folder that the sandbox has too, and the way from it to an option's path."""
        if path.startswith(SANDBOX):
            way = path.removeprefix(SANDBOX).lstrip("/")
            if os.path.normpath(way).split("/")[0] != "..":
                return Place("", str(self._tree.root)), way
            raise InputError(
                f"{script.host} has an include option that climbs out of the tree, to {way}. "
                "Give it as an absolute path, and add that folder to the setting `extra_inputs`."
            )
        for mount, folder in self._mounts.items():
            if entered := entrance(path, folder):
                prefix, inner = entered
                options.rewrites[prefix] = os.path.normpath(f"{SANDBOX}/{mount}/{inner}")
                return Place(mount, os.path.realpath(folder)), inner + path.removeprefix(prefix)
        raise InputError(
            f"{script.host} has an include option for {path}, which is outside the tree and the toolkit, "
            "so workers would not have it. Add its folder to the setting `extra_inputs`."
        )


def _unfollowed(script: Place, option: str) -> InputError:
    return InputError(
        f"{script.host} has the compile option {option.replace(SANDBOX, '<tree>')}, and farm cannot tell "
        "which files that reads. Remove it, or write it with -I and -include."
    )


def _main_sources(script: Script, place: Place) -> list[Place]:
    """The main source for each SOC: the first that exists of the places where scripts look."""
    mains = []
    for ex, plain, file in script.sources:
        usual = [
            f"{ASCENDC}/{ex}/{file}",
            f"{ASCENDC}/{plain}/{file}",
            file,
            f"{ASCENDC}/{plain}/{plain}.cpp",
            f"{ASCENDC}/{ex}/{ex}.cpp",
            f"{ASCENDC}/{os.path.splitext(file)[0]}/{file}",
        ]
        # The scripts of some releases look in these first.
        nested = [f"{folder}/op_kernel/{file}" for folder in {".", f"{ASCENDC}/{plain}", f"{ASCENDC}/{ex}"}]
        mains += [next(filter(None, map(place.parent.file, usual)), None), *map(place.parent.file, nested)]
    if script.sources and not any(mains):
        ex, _, file = script.sources[0]
        wanted = os.path.normpath(f"{place.parent.host}/{ASCENDC}/{ex}/{file}")
        raise InputError(
            f"{wanted} is missing, and {place.host} names it as its source. "
            "Restore it, or prepare the tree again, as `farm submit --prepare` does."
        )
    return sorted(set(filter(None, mains)))


def _rewritten(path: Path, data: bytes, rewrites: dict[str, str]) -> str:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text: {error.reason}. Save it as UTF-8.") from error
    prefixes = "|".join(map(re.escape, sorted(rewrites, key=len, reverse=True)))
    whole_prefix = rf"""((?:^|[\s"',=])(?:-\w+)?)({prefixes})(?=[/\s"',\\])"""
    return re.sub(whole_prefix, lambda match: match[1] + rewrites[match[2]], text)
