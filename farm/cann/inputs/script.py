"""What a generated operator script says about its sources, read without running it."""

import ast
import posixpath
import re
import threading
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice, product

from farm.action import SANDBOX
from farm.cann.inputs.includes import Include, possible_names

# Stands for a value that the script gets from its host. It reads like the variables that options may hold.
UNKNOWN = "$"
MAX_VALUES = 64

# clang's options that name files: those that add a folder, those that force a header in, and the rest.
_FOLDER = (
    r"I|isystem(?:-after)?|iquote|idirafter|(?:cxx|stdlib\+\+)-isystem"
    r"|-include-directory(?:-after)?|-embed-dir"
)
_FORCED = r"-?include|-?imacros"
_UNFOLLOWED = "|".join(
    (
        r"include-pch|iprefix|iwithprefix(?:before)?|-include-(?:with-)?prefix[\w-]*",
        r"isysroot|iwithsysroot|-sysroot|iframework\w*|F(?=[/.@])|i?vfsoverlay|remap-file|working-directory",
        r"-config(?:-\w+-dir)?|fmodule(?:s\b|-map-file|-file)|fprebuilt-module-path|f(?:pass-)?plugin(?==)",
        r"fprofile-(?:(?:instr-|sample-)?use|list|remapping-file)|fauto-profile|fsanitize[\w-]*list",
        r"fxray-(?:attr-list|\w+-instrument)|mlink-[\w-]*bitcode[\w-]*|fembed-offload-object",
    )
)
_RESPONSE_FILE = rf"""(?<![^\s"',])(?!{SANDBOX})@(?=[\w/.@])"""
_FLAG = (
    rf"(?:(?P<unfollowed>(?<![\w/.-])-(?:{_UNFOLLOWED})|{_RESPONSE_FILE})"
    rf"|(?<![\w/.-])-(?:{_FOLDER}|(?P<forced>{_FORCED})))"
)
_HAS_FLAG = re.compile(_FLAG)
_OPTION = re.compile(_FLAG + r"""[\s"',=]*(?P<path>[^\s"',]*)""")
# These hand the next word to a part of the compiler, and can stand between a flag and its value.
_PASS_ON = re.compile(r"""-X(?:clang|preprocessor|assembler)\b[\s"',=]*""")
_DEFINITION = re.compile(rb"-D\s*\w+(?:\([^)]*\))?=(\S*)")
_SAME_PATH = {"os.path.realpath", "os.path.abspath", "os.path.normpath", "str"}

# Neither the parser of Python 3.11 nor a filter of warnings is safe in two threads at once.
_PARSING = threading.Lock()

_Statement = ast.expr | ast.Assign


@dataclass(frozen=True)
class Script:
    """Paths that the script derives from its own location start with SANDBOX."""

    # Each way to name the main source, as (ex folder, plain folder, file). Empty if the script is unfamiliar.
    sources: tuple[tuple[str, str, str], ...] = ()
    include_folders: tuple[str, ...] = ()
    forced_includes: tuple[str, ...] = ()
    # Options that read files in a way that cannot be followed, each with the path that it gives.
    unfollowed: tuple[tuple[str, str], ...] = ()
    # What its -D options could give an include for a name.
    defined_names: frozenset[Include] = frozenset()
    # The folders above it from which it builds paths.
    parents: tuple[str, ...] = ()


@lru_cache(maxsize=256)
def read_script(data: bytes, path: str) -> Script:
    """Reads the script whose place in the sandbox is `path`."""
    try:
        with _PARSING, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            module = ast.parse(data)
        statements = list(_simple_statements(module))
        names = _Names(statements, f"{SANDBOX}/{path}")
        options = list(_options(statements, data, names))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return Script()
    followed = [match for match in options if not match["unfollowed"]]
    definitions = b" ".join(_DEFINITION.findall(data)).translate(None, b"\\'[]")
    return Script(
        sources=_source_names(names),
        include_folders=tuple(dict.fromkeys(match["path"] for match in followed if not match["forced"])),
        forced_includes=tuple(dict.fromkeys(match["path"] for match in followed if match["forced"])),
        unfollowed=tuple((match[0], match["path"]) for match in options if match["unfollowed"]),
        defined_names=frozenset(possible_names(definitions) if definitions else ()),
        parents=tuple(sorted(p for p in names.parents if p.startswith(SANDBOX) and UNKNOWN not in p)),
    )


class _Names:
    """Every text that an expression may have, whichever branches the script takes."""

    def __init__(self, statements: list[_Statement], path: str) -> None:
        self.assigned: dict[str, list[ast.expr]] = defaultdict(list)
        self.parents: set[str] = set()
        self._known = {"__file__": [path]}
        for statement in statements:
            if isinstance(statement, ast.Assign):
                for target in statement.targets:
                    if isinstance(target, ast.Name):
                        self.assigned[target.id].append(statement.value)

    def values(self, node: ast.AST) -> list[str]:
        match node:
            case ast.Constant(value=str(text)):
                return [text]
            case ast.Name(id=name):
                return self._variable(name)
            case ast.FormattedValue(value=value):
                return self.values(value)
            case ast.JoinedStr(values=parts):
                return ["".join(texts) for texts in self._combinations(parts)]
            case ast.BinOp(left=left, op=ast.Add(), right=right):
                return ["".join(texts) for texts in self._combinations([left, right])]
            case ast.Call(func=function, args=[first, *_] as arguments):
                called = ast.unparse(function)
                if called == "os.path.join":
                    return [posixpath.join(*texts) for texts in self._combinations(arguments)]
                if called == "os.path.dirname":
                    self.parents.update(parents := [_parent(text) for text in self.values(first)])
                    return parents
                if called in _SAME_PATH:
                    return self.values(first)
        used = (name for name in ast.walk(node) if isinstance(name, ast.Name))
        in_tree = any(SANDBOX in text for name in used for text in self.values(name))
        return [f"{SANDBOX}/{UNKNOWN}" if in_tree else UNKNOWN]

    def _variable(self, name: str) -> list[str]:
        if name not in self._known:
            self._known[name] = [UNKNOWN]  # Ends the recursion of a name that is defined by itself.
            texts = [text for node in self.assigned[name] for text in self.values(node)]
            self._known[name] = list(dict.fromkeys(texts)) or [UNKNOWN]
        return self._known[name]

    def _combinations(self, nodes: list[ast.expr]) -> Iterator[tuple[str, ...]]:
        return islice(product(*map(self.values, nodes)), MAX_VALUES)


def _parent(path: str) -> str:
    return path if UNKNOWN in path else posixpath.dirname(posixpath.normpath(path))


def _simple_statements(block: ast.AST) -> Iterator[_Statement]:
    for node in ast.iter_child_nodes(block):
        match node:
            case ast.Expr(value=ast.Constant()):
                continue
            case ast.Assign() | ast.expr():
                yield node
            case _:
                yield from _simple_statements(node)


def _options(statements: list[_Statement], data: bytes, names: _Names) -> Iterator[re.Match[str]]:
    # Walking every statement of a real script would take several times as long as parsing it.
    lines = enumerate(data.splitlines(), 1)
    suspects = ((number, line) for number, line in lines if b"-" in line or b"@" in line)
    flagged = {n for n, line in suspects if b"@" in line or _HAS_FLAG.search(line.decode(errors="replace"))}
    for statement in statements:
        if not flagged.isdisjoint(range(statement.lineno, (statement.end_lineno or 0) + 1)):
            for text in _texts(statement, names):
                yield from _OPTION.finditer(_PASS_ON.sub("", text.replace('\\"', '"')))


def _texts(node: ast.AST, names: _Names) -> Iterator[str]:
    """The option strings within a statement. A flag that stands alone in a list is joined to its value."""
    match node:
        case ast.Constant() | ast.JoinedStr():
            yield from names.values(node)
        case ast.BinOp(op=ast.Add()) if not any(isinstance(n, ast.List) for n in ast.walk(node)):
            yield from names.values(node)
        case ast.List(elts=items) | ast.Tuple(elts=items):
            items = [item for item in items if not _PASS_ON.fullmatch(str(getattr(item, "value", "")))]
            for item, following in zip(items, [*items[1:], None], strict=False):
                for text in _texts(item, names):
                    if following and _HAS_FLAG.fullmatch(text):
                        yield from (f"{text} {value}" for value in names.values(following))
                    else:
                        yield text
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _texts(child, names)


def _source_names(names: _Names) -> tuple[tuple[str, str, str], ...]:
    by_soc = [node for node in names.assigned["src_file_dict"] if isinstance(node, ast.Dict)]
    files = [file for table in by_soc for file in table.values]
    for node in names.assigned["ascendc_src_file"]:
        if not (by_soc and isinstance(node, ast.Name) and node.id == "src_file"):
            files.append(node)
    choices = [names.assigned["ascendc_src_dir_ex"], names.assigned["ascendc_src_dir"], files]
    ex, plain, file = ([text for node in nodes for text in names.values(node)] for nodes in choices)
    if any(UNKNOWN in text or SANDBOX in text for text in ex + plain + file):
        return ()
    return tuple(dict.fromkeys(product(ex, plain, file)))
