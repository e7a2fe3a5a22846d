"""Runs a graph of steps on the farm. It deals in actions, and knows nothing of CANN."""
