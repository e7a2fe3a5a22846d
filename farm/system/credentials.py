"""Keeps passwords and a bucket's credentials from the programs that farm starts."""

import contextlib
import os

VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_SECURITY_TOKEN")
# Each can hold a URL with a password.
URL_VARIABLES = ("FARM_REDIS_URL", "FARM_STORE", "FARM_CACHE_FROM")
_SECRET_FILE_VARIABLES = ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "AWS_WEB_IDENTITY_TOKEN_FILE")
# In /proc/self/stat, counted from the field after the program's name.
_ENVIRONMENT_START_FIELD = 47
hidden: dict[str, str] = {}


def hide() -> None:
    """Takes a bucket's credentials out of the environment, so that no child process inherits them."""
    hidden.update({name: os.environ.pop(name).strip() for name in VARIABLES if name in os.environ})


def for_own_worker() -> dict[str, str]:
    """The variables for a worker that starts in another folder."""
    return hidden | _files_named_by(*_SECRET_FILE_VARIABLES, "AWS_CA_BUNDLE")


def files() -> list[str]:
    """Where a bucket's credentials may be saved."""
    paths = [os.path.expanduser("~/.aws"), *_files_named_by(*_SECRET_FILE_VARIABLES).values()]
    return [path for path in paths if os.path.isabs(path) and path != os.devnull]


def erase_from_proc() -> None:
    """/proc shows the variables that a process was started with, even those that it has removed since."""
    with contextlib.suppress(OSError, IndexError), open("/proc/self/mem", "r+b", buffering=0) as memory:
        with open("/proc/self/stat", "rb") as stat, open("/proc/self/environ", "rb") as environ:
            address = int(stat.read().rpartition(b") ")[2].split()[_ENVIRONMENT_START_FIELD])
            variables = environ.read().split(b"\0")
        for variable in variables:
            name, _, value = variable.partition(b"=")
            if os.fsdecode(name).upper() in (*VARIABLES, *URL_VARIABLES):
                if name in os.environb:
                    # This gives the C library a copy of its own, for child processes.
                    os.environb[name] = os.environb[name]
                os.pwrite(memory.fileno(), b"*" * len(value), address + len(name) + 1)
            address += len(variable) + 1


def _files_named_by(*variables: str) -> dict[str, str]:
    return {name: os.path.abspath(os.path.expanduser(p)) for name in variables if (p := os.environ.get(name))}
