"""Preparing a tree, and noticing that it is stale."""
