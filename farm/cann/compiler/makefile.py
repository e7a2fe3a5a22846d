"""Reads the makefile by which asc_opc compiles one batch of a kernel's tiling keys.

    ALL: <stem>_<key> <stem>_<key>

    <stem>_<key>:
        <bisheng> -c <options> -o <object> <options>

For the Ascend 310P, a recipe is `<command> 2>/dev/null || <the command with more options>`.
asc_opc also runs such a command by itself: to learn a kernel's type if the source declares none, and for a
static shape.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

FALLBACK = " 2>/dev/null || "
KEY_OPTION = "-DTILING_KEY_VAR="
# Neither make nor a shell gives any of these characters a meaning within a recipe.
_PLAIN_WORDS = re.compile(r"[A-Za-z0-9_@%+=:,./ -]+")
_TARGET = re.compile(r"[A-Za-z0-9_+./-]+_([A-Za-z0-9]+)")


class OtherShape(Exception):
    """Only the real make can be trusted with this. The text says what is unusual."""


class KeyRecipe(NamedTuple):
    # The tiling key.
    number: str
    # Each is tried if the one before it has failed.
    commands: list[list[str]]

    @property
    def object(self) -> str:
        words = self.commands[0]
        return words[words.index("-o") + 1]


def without_jobs(args: Sequence[str]) -> list[str]:
    """make's arguments, less those that say how many commands it runs at once."""
    return [
        arg
        for before, arg in zip(["", *args], args, strict=False)
        if not re.fullmatch(r"-j\d*|--jobs(=\d+)?", arg)
        and not (before in ("-j", "--jobs") and arg.isdigit())
    ]


def makefile_named(args: Sequence[str]) -> str:
    match without_jobs(args):
        case ["-f", path]:
            return path
    raise OtherShape("make has other arguments than -f and -j")


def read_recipes(text: str) -> list[KeyRecipe]:
    first, *rules = [line for line in text.split("\n") if line] or [""]
    goal, *targets = first.split() or [""]
    heads = [f"{target}:" for target in dict.fromkeys(targets)]
    if goal != "ALL:" or not targets or rules[::2] != heads or len(rules) != 2 * len(targets):
        raise OtherShape("its makefile does not have one rule of one line for each key")
    recipes = [_recipe(target, line) for target, line in zip(targets, rules[1::2], strict=True)]
    if len({recipe.object for recipe in recipes}) != len(recipes):
        raise OtherShape("two keys write one object")
    return recipes


def _recipe(target: str, line: str) -> KeyRecipe:
    named, texts = _TARGET.fullmatch(target), line.removeprefix("\t").split(FALLBACK)
    if not (named and line.startswith("\t") and all(map(_PLAIN_WORDS.fullmatch, texts))):
        raise OtherShape("a rule has a character that make or a shell would interpret")
    return _checked(named[1], [text.split() for text in texts])


def direct_recipe(command: list[str]) -> KeyRecipe:
    numbers = [
        word.removeprefix(KEY_OPTION).removesuffix("UL") for word in command if word.startswith(KEY_OPTION)
    ]
    if not numbers or not all(_PLAIN_WORDS.fullmatch(word) and " " not in word for word in command):
        raise OtherShape("a command has no tiling key, or a word that no recipe could have")
    return _checked(numbers[-1], [command])


def _checked(number: str, commands: list[list[str]]) -> KeyRecipe:
    if any("-c" not in words or words.count("-o") != 1 or words[-1] == "-o" for words in commands):
        raise OtherShape("a command does not compile to one object")
    if len({words[words.index("-o") + 1] for words in commands}) > 1:
        raise OtherShape("the commands of one key write different objects")
    return KeyRecipe(number, commands)
