"""Runs one action in a sandbox. It knows nothing of the board."""
