"""The two names of a SOC: the short one in paths, and the chip that the compiler is given."""

CHIPS = {
    "ascend310p": "Ascend310P3",
    "ascend310b": "Ascend310B1",
    "ascend910": "Ascend910A",
    "ascend910b": "Ascend910B1",
    "ascend910_93": "Ascend910_9391",
    "ascend950": "Ascend950PR_9599",
    "ascend350": "Ascend350_355e",
    "kirinx90": "KirinX90",
    "kirin9030": "Kirin9030",
    "mc62": "MC62CM12AA",
}
_SHORT_NAMES = {chip.lower(): soc for soc, chip in CHIPS.items()}


def chip_name(soc: str) -> str:
    """The value of `--soc_version`. An unknown name passes through."""
    return CHIPS.get(soc.lower(), soc)


def short_name(chip_or_soc: str) -> str:
    return _SHORT_NAMES.get(chip_or_soc.lower(), chip_or_soc.lower())
