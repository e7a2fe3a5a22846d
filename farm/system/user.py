"""Who is running this command. In a container, the user may have no name and no home."""

import getpass
import os
import socket
from contextlib import suppress
from pathlib import Path

# Set by GitLab, GitHub and most others, and by Jenkins.
_CI_VARIABLES = ("CI", "JENKINS_URL")


def login() -> str:
    with suppress(KeyError, OSError):
        return getpass.getuser()
    return str(os.getuid())


def owner(name: str | None = None) -> str:
    """With the host, since colleagues are often all root, each on their own."""
    return f"{name or login()}@{socket.gethostname()}"


def usual_user() -> str:
    """Whose share of a farm a build uses. CI's builds share one, though each has a host name of its own."""
    if any(os.environ.get(name, "").lower() not in ("", "0", "false") for name in _CI_VARIABLES):
        return "ci"
    return owner() if (name := login()) == "root" or name.isdigit() else name


def home_folder() -> Path | None:
    home = os.path.expanduser("~")
    return Path(home) if os.path.isabs(home) else None
