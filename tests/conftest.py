import os
import tempfile
from pathlib import Path

import pytest

from farm.system.removal import remove_tree
from tests.checkouts import Checkout, checkout_toolkit
from tests.cv_tree import CvTree
from tests.harness import RedisServer, Site
from tests.trees import Demo


@pytest.fixture
def site():
    # Not tmp_path, whose name can hold characters that the compiler cannot bear.
    site = Site(Path(tempfile.mkdtemp(prefix="farm-test-")).resolve())
    yield site
    site.close()
    remove_tree(site.folder)


@pytest.fixture
def bucket(site, monkeypatch):
    """The site's commands, and this process, can write to it."""
    from tests.bucket import BucketServer

    site.env |= (server := BucketServer()).env
    for name in {*os.environ, *site.env}:
        if name.startswith("AWS_"):
            monkeypatch.setenv(name, site.env[name]) if name in site.env else monkeypatch.delenv(name)
    yield server
    server.close()


@pytest.fixture(params=["folder", "redis", "bucket"])
def place(request, site):
    """A store of each kind, as the settings name it."""
    if request.param == "redis":
        return RedisServer(site).url
    return str(site.folder / "store") if request.param == "folder" else request.getfixturevalue("bucket").url


@pytest.fixture
def demo(site):
    return Demo(site.folder / "demo")


@pytest.fixture
def cv(site):
    """A made-up tree, whose toolkit is on the site's PATH."""
    return CvTree(site.folder / "cv").source(site)


@pytest.fixture
def toolkit(site):
    """For a made-up operator repository."""
    return checkout_toolkit(site).source(site)


@pytest.fixture
def checkout(site, toolkit):
    return Checkout(site.folder / "ops")
