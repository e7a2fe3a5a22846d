"""Job files: one more producer of steps, behind `farm run` and a nightly's `jobs`."""

from farm.jobs.job import Job
from farm.jobs.loading import load_jobs
from farm.jobs.producer import add_jobs

__all__ = ["Job", "add_jobs", "load_jobs"]
