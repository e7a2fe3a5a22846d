"""All that the compiles of one operator script can read, laid out for a sandbox."""

import glob
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

from farm.action import SANDBOX, TOOLKIT, Inputs, digest_of
from farm.cann.compiler.environment import INCLUDE_VARIABLES
from farm.cann.inputs.caller import MAIN_SOURCE_VARIABLE, Caller, is_on_every_host
from farm.cann.inputs.closure import Closure, Headers
from farm.cann.inputs.includes import Form, Include
from farm.cann.inputs.mounts import Mounts, fixed_mounts, unplaced
from farm.cann.inputs.paths import Place, entrance, path_within
from farm.cann.inputs.script import UNKNOWN, Script, read_script
from farm.cann.inputs.tiling_library import NEAR_SCRIPT
from farm.cann.inputs.toolkit_includes import ToolkitIncludes
from farm.cann.tree import Tree
from farm.errors import InputError
from farm.store.snapshot import Snapshot

ASCENDC = "../ascendc"
COMMON_FOLDERS = ("common", "common/tensor_api", "common/tensor_api/include")
DEFAULT_TOOLKIT = "/usr/local/Ascend/latest/"
PACKED_SOURCES = "../../ascendc_impl.dat"


@dataclass(frozen=True)
class Sources:
    script: str
    inputs: Inputs
    texts: dict[str, str]
    # The tiling libraries that the compiler finds from the place of the script.
    watched: dict[str, str]
    # The caller's variables that lead to sources.
    env: dict[str, str]
    mounts: Mounts = field(compare=False)

    @property
    def digest(self) -> str:
        return digest_of(self.inputs.encode())


@dataclass
class _Options:
    """Where a script's options and its caller's variables lead."""

    folders: list[Place] = field(default_factory=list)
    forced_files: list[Place] = field(default_factory=list)
    forced_names: list[str] = field(default_factory=list)
    # Absolute prefixes in the script, and the folders that the sandbox's copy must name instead.
    rewrites: dict[str, Place] = field(default_factory=dict)
    understood: bool = True
    main_source: Place | None = None
    # By the caller's name for them.
    variable_folders: dict[Path, Place] = field(default_factory=dict)


class SourceScanner:
    def __init__(
        self,
        tree: Tree | None,
        snapshot: Snapshot,
        extra_inputs: Sequence[Path] = (),
        toolkit_home: Path | None = None,
        caller: Caller | None = None,
        toolkit_includes: ToolkitIncludes | None = None,
    ) -> None:
        self._tree, self._snapshot, self._caller = tree, snapshot, caller or Caller()
        self._toolkit_home = toolkit_home
        self._fixed = fixed_mounts(tree.root if tree else None, extra_inputs)
        on_every_host = cache(partial(is_on_every_host, toolkit_home=toolkit_home))
        self._headers = Headers(snapshot, on_every_host, toolkit_includes or ToolkitIncludes())
        self._folder = cache(Place.folder)
        self._scanned: dict[Path, Sources] = {}

    def sources(self, script: Path) -> Sources:
        if script not in self._scanned:
            try:
                self._scanned[script] = self._scan(script)
            except OSError as error:
                raise InputError(f"Cannot read {error.filename}: {error.strerror}. Fix its mode.") from error
        return self._scanned[script]

    def mounts(self, script: Path) -> Mounts:
        """Only the fixed ones, if its sources could not be gathered."""
        return self._scanned[script].mounts if script in self._scanned else Mounts(self._fixed)

    def _scan(self, path: Path) -> Sources:
        place = self._place_of_script(path)
        original = self._snapshot.read(self._headers.file(place.host).digest)
        data = self._caller.expand(original, path)
        script = read_script(data, place.inside)
        options = self._locate_options(script, place)
        self._locate_variables(options)
        closure = self._gather(script, place, options)
        used = {path: one for path, one in options.variable_folders.items() if closure.has_used(one)}
        if used != options.variable_folders:
            # Shells often have a CPATH for other work, which must not set their results apart.
            options.variable_folders = used
            closure = self._gather(script, place, options)
        if os.path.basename(PACKED_SOURCES).encode() in data and (
            packed := place.parent.file(PACKED_SOURCES)
        ):
            closure.add_file(packed)
        closure.add_file(place)
        libraries = list(filter(None, map(place.parent.file, NEAR_SCRIPT)))
        for library in libraries:
            closure.add_way(library)
        mounts = Mounts(self._fixed, [*_starts(script, place, options), *closure.climbed_to])
        inside, inputs, texts = mounts.placed(place.inside), closure.inputs(mounts), {}
        rewrites = {prefix: _in_sandbox(start, mounts) for prefix, start in options.rewrites.items()}
        rewrites |= dict(
            filter(None, map(self._into_toolkit, script.include_folders + script.forced_includes))
        )
        if rewrites or data != original:
            del inputs.files[inside]
            texts[inside] = _rewritten(path, data, rewrites)
            self._check_rewritten(texts[inside], place)
        watched = {mounts.placed(one.inside): self._headers.file(one.host).digest for one in libraries}
        return Sources(inside, inputs, texts, watched, self._variables(options, mounts), mounts)

    def _place_of_script(self, path: Path) -> Place:
        if self._tree is None:
            for own in filter(None, [path, self._caller.main_source]):
                if self._is_the_hosts(str(own)):
                    raise InputError(
                        f"{own} lies within the toolkit, so farm cannot tell the project's headers from the "
                        "toolkit's. Move the project elsewhere."
                    )
            return unplaced(path)
        inside = path_within(path, self._tree.root)
        if inside is None:
            raise InputError(f"The script {path} is outside the tree {self._tree.root}. Name its own tree.")
        # A script finds its sources from where it really lies.
        return Place(inside, os.path.realpath(path))

    def _gather(self, script: Script, place: Place, options: _Options) -> Closure:
        home, closure = place.parent, Closure(self._headers)
        common = [folder for name in COMMON_FOLDERS if (folder := self._folder(home, f"{ASCENDC}/{name}"))]
        standard = {folder.inside for folder in common}
        given = (*options.folders, *options.variable_folders.values())
        others = tuple(folder for folder in given if folder.inside not in standard)
        mains = _main_sources(script, place, options.main_source)
        for main in mains:
            # The real compiler does not look beside the main source, but an older or a simulated one may.
            search = (main.parent, *common, *others)
            named = (Include(Form.ANGLED, name) for name in options.forced_names)
            forced = [found for include in named for found in self._headers.resolve(include, place, search)]
            closure.add_reachable([main, *options.forced_files, *forced], search)
            closure.add_named_indirectly(script.defined_names, search)
        if script.sources and options.understood and not closure.has_computed_include:
            return closure
        for folder in others if self._tree is None else ():
            if home.parent.inside.startswith(f"{folder.inside}/"):
                raise InputError(
                    f"farm cannot tell which files of {folder.host} a compile reads, and the build itself "
                    "lies in that folder. Name a smaller include folder, or write each include's name out."
                )
        everything = [home.folder(ASCENDC), *others, None if script.sources else home]
        anywhere = (*(main.parent for main in mains), *common, *others)
        closure.add_reachable(options.forced_files, anywhere)
        closure.add_named_indirectly(script.defined_names, anywhere)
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
        return closure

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
                if path and os.path.exists(self._caller.cwd / path):
                    raise InputError(
                        f"{place.host} has an include option for {path}, which starts at the caller's "
                        "folder. Give it as an absolute path."
                    )
                if forced and path and UNKNOWN not in path:
                    options.forced_names.append(path)
                else:
                    options.understood = False
                continue
            if path.startswith(SANDBOX):
                start, way = self._from_script(path, place)
            else:
                prefix, start, way = self._from_root(path, is_file=forced)
                entered = start.follow(way.removesuffix(path.removeprefix(prefix)))
                options.rewrites[prefix] = entered or start
            if found := start.file(way) if forced else start.folder(way):
                (options.forced_files if forced else options.folders).append(found)
            elif glob.glob(f"{glob.escape(path)}[, ]*"):
                raise _unfollowed(place, f"-I{path}..., whose path has a comma or a space")
            elif start.file(way):
                raise _unfollowed(place, f"-I{path}, a header map")
        return options

    def _locate_variables(self, options: _Options) -> None:
        if main := self._caller.main_source:
            _, start, way = self._from_root(str(main), is_file=True)
            options.main_source = start.file(way)
        for path in (path for name in INCLUDE_VARIABLES for path in self._caller.folders(name)):
            if not self._is_the_hosts(str(path)):
                _, start, way = self._from_root(str(path), is_file=False)
                if folder := start.folder(way):
                    options.variable_folders[path] = folder

    def _variables(self, options: _Options, mounts: Mounts) -> dict[str, str]:
        placed = {path: _in_sandbox(folder, mounts) for path, folder in options.variable_folders.items()}
        env = {MAIN_SOURCE_VARIABLE: _in_sandbox(options.main_source, mounts)} if options.main_source else {}
        for name in INCLUDE_VARIABLES:
            paths = [p for p in self._caller.folders(name) if p in placed or self._is_the_hosts(str(p))]
            value = ":".join(placed.get(path, str(path)) for path in paths)
            if value and value != self._caller.worker_variables.get(name):
                env[name] = value
        return env

    def _check_rewritten(self, text: str, place: Place) -> None:
        """A worker on this host would otherwise read the files themselves, and not their snapshot."""
        script = read_script(text.encode(), place.inside)
        for path in script.include_folders + script.forced_includes:
            if path.startswith("/") and UNKNOWN not in path and not self._is_the_hosts(path):
                raise _unfollowed(place, f"-I{path}, which it puts together from pieces")

    def _into_toolkit(self, path: str) -> tuple[str, str] | None:
        """The start of a path into this host's toolkit, and what any worker can put in its place."""
        # A tree's scripts stay as they are, so that its cached results do. Every script names the default.
        if (
            self._tree
            or not (self._toolkit_home and path.startswith("/"))
            or path.startswith(DEFAULT_TOOLKIT)
        ):
            return None
        entered = entrance(path, self._toolkit_home)
        return entered and (entered[0], os.path.normpath(f"{TOOLKIT}/{entered[1]}"))

    def _is_the_hosts(self, path: str) -> bool:
        if not path.startswith("/"):
            return path.startswith(UNKNOWN)
        on_every_host = self._headers.on_every_host
        # A tree may have been unpacked within the toolkit.
        is_trees = self._tree and on_every_host(str(self._tree.root)) and path_within(path, self._tree.root)
        return on_every_host(path) and not is_trees

    def _from_script(self, path: str, script: Place) -> tuple[Place, str]:
        """A folder that the sandbox has too, and the way from it to a path that a script has put together."""
        way = path.removeprefix(SANDBOX).lstrip("/")
        if self._tree is None:
            return unplaced("/"), way.partition("/")[2]
        if os.path.normpath(way).split("/")[0] == "..":
            raise InputError(
                f"{script.host} has an include option that leads outside the tree, to {way}. "
                "Give it as an absolute path."
            )
        return Place("", str(self._tree.root)), way

    def _from_root(self, path: str, *, is_file: bool) -> tuple[str, Place, str]:
        """The same for an absolute path, after the start of it that leads into the sandbox."""
        for mount, folder in self._fixed.items():
            if entered := entrance(path, folder):
                prefix, inner = entered
                return prefix, Place(mount, os.path.realpath(folder)), inner + path.removeprefix(prefix)
        prefix = os.path.dirname(path) if is_file else path.rstrip("/")
        return prefix, unplaced(prefix or "/"), path.removeprefix(prefix)


def _starts(script: Script, place: Place, options: _Options) -> list[str]:
    """The folders at which the ways to a script's inputs begin."""
    main = [options.main_source.parent] if options.main_source else []
    # Every script looks into the folder above its own.
    named = [place.parent.parent, *main, *options.rewrites.values(), *options.variable_folders.values()]
    return [*(folder.inside for folder in named), *(p.removeprefix(f"{SANDBOX}/") for p in script.parents)]


def _in_sandbox(place: Place, mounts: Mounts) -> str:
    return os.path.normpath(f"{SANDBOX}/{mounts.placed(place.inside)}")


def _unfollowed(script: Place, option: str) -> InputError:
    return InputError(
        f"{script.host} has the compile option {option.replace(SANDBOX, '<tree>')}, and farm cannot tell "
        "which files that reads. Remove it, or write it with -I and -include."
    )


def _main_sources(script: Script, place: Place, given: Place | None) -> list[Place]:
    """The main source for each SOC: the first that exists of the places where scripts look."""
    mains = [given]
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
    if python := [main.host for main in mains if main and main.host.endswith(".py")]:
        raise InputError(f"{python[0]} is a kernel in Python, and farm can follow only C++ sources.")
    if script.sources and not any(mains):
        ex, _, file = script.sources[0]
        wanted = os.path.normpath(f"{place.parent.host}/{ASCENDC}/{ex}/{file}")
        raise InputError(
            f"{wanted} is missing, and {place.host} names it as its source. "
            "Restore it, or have the build copy it again. In an operator tree, `farm submit --prepare` does."
        )
    return sorted(set(filter(None, mains)))


def _rewritten(path: Path, data: bytes, rewrites: dict[str, str]) -> str:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text: {error.reason}. Save it as UTF-8.") from error
    if not rewrites:
        return text
    prefixes = "|".join(map(re.escape, sorted(rewrites, key=len, reverse=True)))
    whole_prefix = rf"""((?:^|[\s"',=])(?:-\w+)?)({prefixes})(?=[/\s"',\\])"""
    return re.sub(whole_prefix, lambda match: match[1] + rewrites[match[2]], text)
