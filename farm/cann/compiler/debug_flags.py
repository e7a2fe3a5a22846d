"""Debug options, in the form that the compiler accepts."""

from collections.abc import Iterable, Mapping, Sequence

from farm.cann.tree import CMAKE_CACHE, Tree
from farm.errors import InputError, suggestion

DEBUG_OPTIONS = ("oom", "dump_cce", "dump_bin", "dump_loc", "ccec_O0", "ccec_g", "check_flag", "sanitizer")

# cmake's switches, in the order in which upstream joins them.
_CACHE_SWITCHES = {"ENABLE_MSSANITIZER": "sanitizer", "ENABLE_OOM": "oom", "ENABLE_DUMP_CCE": "dump_cce"}
CACHE_OPTIONS = (*_CACHE_SWITCHES, "BISHENG_FLAGS", "KERNEL_TEMPLATE_INPUT")

# Upstream's older scripts pass `debug`, which the compiler rejects.
_TRANSLATIONS = {"debug": ("ccec_O0", "ccec_g")}


def debug_flags(
    *,
    sanitizer: bool,
    oom: bool,
    debug: bool,
    dump_cce: bool,
    op_debug_config: Sequence[str],
    kernel_template_input: str | None,
    tiling_key: Sequence[str] = (),
) -> dict[str, str]:
    if wrong := [key for key in tiling_key if not (key.isascii() and key.isdigit())]:
        raise InputError(f"--tiling-key takes numbers, and {wrong[0]!r} is none. Write it as in 1,1001.")
    switches = {"sanitizer": sanitizer, "oom": oom, "debug": debug, "dump_cce": dump_cce}
    flags = {
        "op_debug_config": joined_debug_config([*filter(switches.get, switches), *op_debug_config]),
        "kernel-template-input": kernel_template_input,
        "tiling_key": ",".join(dict.fromkeys(tiling_key)),
    }
    return {flag: value for flag, value in flags.items() if value}


def configured_flags(tree: Tree) -> dict[str, str]:
    """The flags that the tree's cmake options ask for. BISHENG_FLAGS replaces the switches."""
    switched = [word for option, word in _CACHE_SWITCHES.items() if tree.is_on(option)]
    try:
        config = joined_debug_config([given] if (given := _value(tree, "BISHENG_FLAGS")) else switched)
    except InputError as error:
        raise InputError(f"{tree.root / CMAKE_CACHE}: BISHENG_FLAGS: {error}") from None
    flags = {"op_debug_config": config, "kernel-template-input": _value(tree, "KERNEL_TEMPLATE_INPUT")}
    return {flag: value for flag, value in flags.items() if value}


def with_flags(flags: Mapping[str, str], more: Mapping[str, str]) -> dict[str, str]:
    """Debug options add up. Any other flag is replaced."""
    joined = {**flags, **more}
    if "op_debug_config" in flags and "op_debug_config" in more:
        joined["op_debug_config"] = joined_debug_config([flags["op_debug_config"], more["op_debug_config"]])
    return joined


def _value(tree: Tree, option: str) -> str:
    """Upstream's commands go through a shell, which takes quotes off."""
    return tree.cache.get(option, "").strip("'\"")


def joined_debug_config(values: Iterable[str]) -> str:
    """One value for `--op_debug_config`, of which the compiler heeds only the last."""
    words = (word.strip() for value in values for word in value.split(","))
    options = dict.fromkeys(option for word in words if word for option in _TRANSLATIONS.get(word, (word,)))
    for option in options:
        if option not in DEBUG_OPTIONS:
            raise InputError(
                f"{option!r} is not a debug option; the compiler knows {', '.join(DEBUG_OPTIONS)}."
                + suggestion(option, DEBUG_OPTIONS)
            )
    return ",".join(options)


def keeps_dumps(flags: Mapping[str, str]) -> bool:
    """Whether the compiler leaves its scratch files behind."""
    return "dump_" in flags.get("op_debug_config", "") or flags.get("op_debug_level", "0") != "0"
