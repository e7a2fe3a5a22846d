"""Debug options, in the form that the compiler accepts."""

from collections.abc import Iterable, Mapping, Sequence

from farm.errors import InputError, suggestion

DEBUG_OPTIONS = ("oom", "dump_cce", "dump_bin", "dump_loc", "ccec_O0", "ccec_g", "check_flag", "sanitizer")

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
) -> dict[str, str]:
    switches = {"sanitizer": sanitizer, "oom": oom, "debug": debug, "dump_cce": dump_cce}
    flags = {
        "op_debug_config": joined_debug_config([*filter(switches.get, switches), *op_debug_config]),
        "kernel-template-input": kernel_template_input,
    }
    return {flag: value for flag, value in flags.items() if value}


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
