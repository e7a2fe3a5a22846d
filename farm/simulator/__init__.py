"""A simulated compiler and a small tree, for trying the farm without a toolkit."""
