"""The lists and the index of the config tree."""
