"""Serves the asc_opc calls of somebody else's build from the farm."""
