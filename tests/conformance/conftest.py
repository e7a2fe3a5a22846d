import pytest

from tests.corpus import Entry, corpus_location
from tests.harness import unavailable


@pytest.fixture(scope="session")
def corpus_folder():
    folder = corpus_location()
    if not (folder / "corpus").is_file():
        unavailable("the corpus of real operator trees is absent; set FARM_CORPUS")
    return folder


@pytest.fixture
def unpack(site, corpus_folder):
    """Unpacks a corpus entry, and puts its compiler on the site's PATH."""

    def unpack(name, *flags):
        entry = Entry(corpus_folder, name, site.folder / name, site.env, *flags)
        site.env |= entry.env
        return entry

    return unpack
