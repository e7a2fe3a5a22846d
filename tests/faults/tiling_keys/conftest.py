import pytest

from tests.cv_tree import CvTree
from tests.faults.gate import Gate
from tests.faults.tiling_keys.key_farm import PLAIN


@pytest.fixture
def cv(site):
    return CvTree(site.folder / "cv", tiling_keys=True).source(site)


@pytest.fixture
def key_gate(site, cv):
    gate = Gate(site, cv, "bisheng")
    yield gate
    gate.release()


@pytest.fixture
def start_on_a(farm, gate):
    """Starts a build whose kernel runs on the worker a, with the worker b idle beside it."""

    def start(*flags, ops=PLAIN, slots=1, b_env=None, **env):
        gate.hold("a")
        a = farm.worker("a", slots=slots)
        build = farm.submit(ops, "--json", *flags, **env)
        gate.call(1)
        b = farm.worker("b", slots=slots, **b_env or {})
        gate.release("a")
        return build, a, b

    return start
