"""The read-only web pages and metrics."""
