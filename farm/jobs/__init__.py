"""Job files: one more producer of steps, behind `farm run` and a nightly's `jobs`."""
