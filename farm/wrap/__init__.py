"""Serves the compiler calls of somebody else's build from the farm."""
