"""Who is running this command."""

import getpass
import os
import socket
from contextlib import suppress


def owner() -> str:
    """With the host, since colleagues are often all root, each on their own."""
    user = str(os.getuid())
    with suppress(KeyError, OSError):
        user = getpass.getuser()
    return f"{user}@{socket.gethostname()}"
