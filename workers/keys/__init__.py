"""Spreads the tiling keys of kernels over slots and hosts. docs/reference/tiling-keys.md explains how."""
