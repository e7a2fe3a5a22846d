"""The order in which a build starts its kernels."""

from tests.faults.farm_under_test import POSTS_AT_ONCE
from tests.harness import wait_for

OPS = "Col2im,GridSample,GridUnnormal"


def operators(kernels):
    return [kernel.partition("_")[0] for kernel in kernels]


def submit_before_any_worker(site, cv, *flags):
    """So that the order is the board's, and owes nothing to which operator was posted first."""
    build = site.start("submit", "--tree", cv.tree, "--ops", OPS, *flags, **POSTS_AT_ONCE)
    wait_for(lambda: "Waiting for a worker" in build.stderr)
    worker = site.worker("a", "--soc", cv.soc, "--slots", 1)
    build.wait()
    worker.popen.terminate()
    worker.wait()
    started = cv.started()
    cv.forget_calls()
    return started


def test_one_of_each_operator_goes_first_and_with_history_the_longest(site, cv):
    site.redis()
    cv.control({"match": "^Col2im_bfloat16", "do": "ok", "seconds": 3})
    assert set(operators(submit_before_any_worker(site, cv)[:3])) == set(OPS.split(","))
    cv.control()
    for source in cv.tree.glob("build/tbe/ascendc/**/*.cpp"):
        source.write_text(source.read_text() + "// History outlasts an edit.\n")
    assert submit_before_any_worker(site, cv)[0].startswith("Col2im_bfloat16")
