"""The logic of `farm check` and `farm compare`."""
