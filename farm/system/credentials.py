"""A bucket's credentials, which are taken out of the environment so that no child process inherits them."""

import os

VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_SECURITY_TOKEN")
_FILE_VARIABLES = (
    "AWS_CONFIG_FILE",
    "AWS_SHARED_CREDENTIALS_FILE",
    "AWS_CA_BUNDLE",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
)
hidden: dict[str, str] = {}


def hide() -> None:
    hidden.update({name: os.environ.pop(name).strip() for name in VARIABLES if name in os.environ})


def for_own_worker() -> dict[str, str]:
    """The variables for a worker that starts in another folder."""
    files = {name: os.path.expanduser(path) for name in _FILE_VARIABLES if (path := os.environ.get(name))}
    return hidden | {name: os.path.abspath(path) for name, path in files.items()}
