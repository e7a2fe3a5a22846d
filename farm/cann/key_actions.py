"""What the compile of a tiling key depends on, in a form that is the same on every host.

A key reads the kernel's sources, the toolkit, and the files that asc_opc generated for it. It does not read
the script, the binary JSON or the tiling library: all that those decide is in its command or those files.
"""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

from farm.action import SANDBOX, Action, Digest, Frozen, Inputs, digest_of
from farm.cann.compiler.makefile import KeyRecipe, OtherShape
from farm.cann.compiler.toolkit import Toolkit
from farm.store.evictions import key_group
from farm.system.files import read_file

# Left out of a tiling key's digest, or it would change with the year that a script holds, and with every
# other operator in an op info store.
_READ_BY_ASC_OPC_ALONE = ("*.py", "*/aic-*-ops-info.json")
# Shells and Python set these on the way from the launcher to make, and they mean nothing to a compiler.
_IGNORED_VARIABLES = {"_", "LC_CTYPE", "OLDPWD", "PWD", "PYTHONPATH", "SHLVL"}
_TOOLKIT = "@FARM_TOOLKIT_"
_SEARCH_PATHS = ("PATH", "LD_LIBRARY_PATH")
# These options read further options from a file, or write more than the object.
_UNUSUAL_OPTION = re.compile(r"@|-M|--?save-temps|-ftime-trace|-gsplit-dwarf|-Wp,-M|--config")
# What comes before a path in one word, as in -I/folder or --sysroot=/folder.
_OPTION = re.compile(r"-[IL]|-i(?:nclude|macros|system|quote|dirafter)|[^=/]*=|")
_INCLUDE = re.compile(r'#\s*include\s*["<]([^">\n]+)')


class KeyBatch(Frozen):
    """All that a host with the same toolkit needs to compile some keys of a kernel."""

    # What the keys share. Its `texts` are the generated files.
    shared: Action
    sources: Inputs
    # Each after the name of its entry in the store. The board knows a key by its place here.
    recipes: list[tuple[str, KeyRecipe]]
    # A path in a command that only this host is known to have. If there is one, the keys stay here.
    outside_path: str
    # As in `Result`.
    key_pack: Digest | None = None


class HostPaths:
    """Replaces this host's paths with placeholders, and back."""

    def __init__(self, sandbox: str, toolkit: Toolkit) -> None:
        """`sandbox` is the path that the compiler sees."""
        self._programs, self._toolkit = toolkit.programs, toolkit
        homes = {f"{_TOOLKIT}{number}@": home for number, home in enumerate(toolkit.real_homes)}
        self._paths = {SANDBOX: sandbox, **homes}
        self._placeholders = {str(toolkit.home): next(iter(homes))}
        self._placeholders |= {path: placeholder for placeholder, path in self._paths.items()}
        longest_first = "|".join(map(re.escape, sorted(self._placeholders, key=len, reverse=True)))
        self._path = re.compile(rf"(?<![\w./+-])(?:{longest_first})(?![\w.+-])")
        self._hide_word, self._restore_word = cache(self._hide_after_option), cache(self.restore)

    def hide(self, text: str) -> str:
        return self._path.sub(lambda found: self._placeholders[found[0]], text)

    def restore(self, text: str) -> str:
        for placeholder, path in self._paths.items():
            text = text.replace(placeholder, path)
        return text

    def hide_recipe(self, recipe: KeyRecipe) -> KeyRecipe:
        commands = [[self._name_of(first), *map(self._hide_word, rest)] for first, *rest in recipe.commands]
        return KeyRecipe(recipe.number, commands)

    def restore_recipe(self, recipe: KeyRecipe) -> KeyRecipe:
        commands = [[self._programs[name], *map(self._restore_word, rest)] for name, *rest in recipe.commands]
        return KeyRecipe(recipe.number, commands)

    def restore_action(self, action: Action) -> Action:
        texts, env = ({k: self.restore(v) for k, v in part.items()} for part in (action.texts, action.env))
        return action.model_copy(update={"texts": texts, "env": env})

    def unhashed_path(self, words: Iterable[str]) -> str:
        """The first file or folder in these words of a command whose contents no digest covers."""
        paths = (_split_option(self._hide_word(word))[1] for word in words)
        return next(filter(self.is_unhashed, filter(None, map(self.outside, paths))), "")

    def outside(self, hidden: str) -> str:
        """What a hidden path names on this host, if that exists and no placeholder leads to it."""
        if hidden.startswith(_TOOLKIT) and not os.path.normpath(hidden).startswith(_TOOLKIT):
            hidden = os.path.normpath(self.restore(hidden))
        return hidden if hidden.startswith("/") and os.path.exists(hidden) else ""

    def is_unhashed(self, path: str) -> bool:
        """A program in front of the compiler, such as ccache, is not read by it. Nor is a device."""
        real = Path(os.path.realpath(path))
        if any(map(real.is_relative_to, self._toolkit.real_homes)):
            return False
        if any(f"{header}/".startswith(f"{real}/") for header in self._toolkit.host_headers):
            return False
        return real.is_dir() or (real.is_file() and real.name not in ("ccache", *self._programs))

    def _hide_after_option(self, word: str) -> str:
        option, path = _split_option(word)
        return option + self.hide(path)

    def _name_of(self, program: str) -> str:
        name = os.path.basename(program)
        if name not in ("bisheng", "ccec") or self._programs.get(name) != os.path.normpath(program):
            raise OtherShape(f"{name} is not the compiler that the toolkit's fingerprint covers")
        return name


def key_batch(
    kernel: Action,
    inputs: Inputs,
    recipes: Sequence[KeyRecipe],
    variables: Mapping[str, str],
    paths: HostPaths,
    root: Path,
    salt: str = "",
    key_pack: str | None = None,
) -> KeyBatch:
    """`variables` are those that asc_opc has changed, and `root` is the sandbox on this host.

    With a `salt`, no other compile shares the entries.
    """
    hidden = [paths.hide_recipe(recipe) for recipe in recipes]
    sources = _sources(kernel, inputs)
    files = _NamedFiles(kernel, sources, paths, str(root))
    words = {word for recipe in hidden for command in recipe.commands for word in command[1:]}
    objects = {recipe.object for recipe in hidden}
    for word in sorted(words - objects):
        files.add_word(word)
    folders = {*sources.folders, *files.folders_of(objects)}
    sources = sources.model_copy(update={"folders": tuple(sorted(folders))})
    shared = Action(
        kind="compile",
        name=kernel.name,
        args=(),
        inputs=digest_of(sources.encode()),
        texts=files.generated,
        env=kernel.env | {name: paths.hide(value) for name, value in variables.items()},
        cwd=kernel.cwd,
        toolkit=kernel.toolkit,
    )
    group, common = key_group(kernel), shared.key + salt

    def entry(recipe: KeyRecipe) -> str:
        text = "\n".join([common, *map(" ".join, recipe.commands)])
        return f"{group}-{digest_of(text.encode())}"

    named = [(entry(recipe), recipe) for recipe in hidden]
    # Validation would copy every word of every command.
    outside = max(files.outside_paths, key=paths.is_unhashed, default="")
    return KeyBatch.model_construct(
        shared=shared, sources=sources, recipes=named, outside_path=outside, key_pack=key_pack
    )


def key_pack_of(kernel: Action, inputs: Inputs) -> str:
    """The name of the pack with its keys. Like them, it does not depend on the script or the library."""
    args = [arg for arg in kernel.args if not arg.startswith("--tiling_key=")]
    sources = digest_of(_sources(kernel, inputs).encode())
    return digest_of(repr([kernel.name, args, sources, kernel.toolkit]).encode())


def changed_variables(given: Mapping[str, str], seen: Mapping[str, str]) -> dict[str, str]:
    """What was set between asc_opc's start and make's. Of a search path, only the new folders count."""
    changed = {name: seen[name] for name in seen.keys() - _IGNORED_VARIABLES if seen[name] != given.get(name)}
    for name in changed.keys() & set(_SEARCH_PATHS):
        known = {"", *given.get(name, "").split(":")}
        changed[name] = ":".join(folder for folder in changed[name].split(":") if folder not in known)
    return changed


def _sources(kernel: Action, inputs: Inputs) -> Inputs:
    def is_source(path: str) -> bool:
        return not any(fnmatchcase(path, pattern) for pattern in _READ_BY_ASC_OPC_ALONE)

    files = {path: file for path, file in inputs.files.items() if is_source(path)}
    # Sources are named through the script's folder, as in `dynamic/../ascendc`.
    scripts = [path for path in (*inputs.files, *kernel.texts) if path.endswith(".py")]
    return Inputs(
        files=files,
        folders=(*inputs.folders, *filter(None, map(os.path.dirname, scripts))),
        links={path: first for path, first in inputs.links.items() if path in files},
    )


def _split_option(word: str) -> tuple[str, str]:
    option = _OPTION.match(word)
    assert option
    return option[0], word[option.end() :]


class _NamedFiles:
    """Gathers the generated files that commands name, and refuses a command that could read any other."""

    def __init__(self, kernel: Action, sources: Inputs, paths: HostPaths, root: str) -> None:
        self.generated: dict[str, str] = {}
        self.outside_paths: list[str] = []
        self._sources, self._paths = sources, paths
        self._root = root
        self._work = f"{kernel.cwd}/"
        self._relative_starts = {".", "..", *os.listdir(f"{self._root}/{self._work}")}

    def add_word(self, word: str) -> None:
        path = _split_option(word)[1]
        if path.startswith(SANDBOX):
            self._add(path.removeprefix(SANDBOX))
        elif SANDBOX in word or path.partition("/")[0] in self._relative_starts:
            raise OtherShape(f"farm cannot tell which files {word} names")
        elif _UNUSUAL_OPTION.match(word) and not word.startswith(_TOOLKIT):
            raise OtherShape(f"{word} reads or writes further files")
        else:
            self.outside_paths += filter(None, [self._paths.outside(path)])

    def folders_of(self, objects: Iterable[str]) -> set[str]:
        folders = {os.path.dirname(path).removeprefix(f"{SANDBOX}/") for path in objects}
        if not all(f"{os.path.normpath(folder)}/".startswith(self._work) for folder in folders):
            raise OtherShape("an object lies outside the working folder")
        return set(map(os.path.normpath, folders))

    def _add(self, way: str) -> None:
        """`way` leads from the sandbox."""
        name, path = os.path.normpath(way.lstrip("/") or "."), self._root + way
        if name in self._sources.files or name in self.generated:
            return
        if not f"{name}/".startswith(self._work):
            if os.path.isfile(path):
                raise OtherShape(f"a key reads {name}, which is neither a source nor generated")
            return
        # The worker would follow a link to what the compile cannot see.
        if not (os.path.isfile(path) and os.path.realpath(path).startswith(f"{self._root}/")):
            raise OtherShape(f"a command names {name}, which is not a generated file")
        try:
            text = read_file(path).decode()
        except UnicodeDecodeError:
            raise OtherShape(f"{name} is not UTF-8 text") from None
        self.generated[name] = self._paths.hide(text)
        for included in sorted(set(_INCLUDE.findall(self.generated[name]))):
            found = os.path.join(os.path.dirname(path), included.replace(SANDBOX, self._root))
            if found.startswith(f"{self._root}/") and os.path.isfile(found):
                self._add(found.removeprefix(self._root))
            else:
                self.outside_paths += filter(None, [self._paths.outside(included)])
