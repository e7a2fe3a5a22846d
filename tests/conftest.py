import tempfile
from pathlib import Path

import pytest

from farm.system.files import remove_tree
from tests.harness import Site, unavailable
from tests.trees import Demo, Entry, corpus_location


@pytest.fixture(scope="session")
def corpus_folder():
    folder = corpus_location()
    if not (folder / "corpus").is_file():
        unavailable("the corpus of real operator trees is absent; set FARM_CORPUS")
    return folder


@pytest.fixture
def site():
    # Not tmp_path, whose name can hold characters that the compiler cannot bear.
    site = Site(Path(tempfile.mkdtemp(prefix="farm-test-")).resolve())
    yield site
    site.close()
    remove_tree(site.folder)


@pytest.fixture
def demo(site):
    return Demo(site.folder / "demo")


@pytest.fixture
def unpack(site, corpus_folder):
    """Unpacks a corpus entry, and puts its compiler on the site's PATH."""

    def unpack(name, *flags):
        entry = Entry(corpus_folder, name, site.folder / name, site.env, *flags)
        site.env |= entry.env
        return entry

    return unpack


@pytest.fixture
def cv(unpack):
    return unpack("cv-ascend950")
