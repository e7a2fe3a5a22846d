"""Spreads the tiling keys of kernels over slots and hosts. docs/tiling-keys.md gives the whole picture."""
