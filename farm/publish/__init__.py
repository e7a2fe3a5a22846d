"""The folders that farm writes for its users: output roots, job outputs, nightly runs and reports."""
