import random

import pytest

from farm.action import Action, digest_of
from farm.store import evictions
from farm.store.evictions import EVERYTHING, Evictions, subject_of, worker_subject
from farm.store.known_evictions import Reading


def kernel(name="Add_0", soc="Ascend950", toolkit="9.0", sources=b"", flags=()):
    args = ("asc_opc", f"--soc_version={soc}", *flags)
    return Action(kind="compile", name=name, args=args, inputs=digest_of(sources), toolkit=toolkit)


def test_a_mark_covers_a_kernel_with_any_sources_and_flags_but_no_other_soc_or_toolkit():
    assert subject_of(kernel()) == subject_of(kernel(sources=b"edited", flags=["--op_debug_config=oom"]))
    others = [kernel(), kernel(name="Add_1"), kernel(soc="Ascend910B1"), kernel(toolkit="simulated")]
    assert len(set(map(subject_of, others))) == 4


def test_a_list_of_version_1_is_read():
    assert Evictions.decode(b'{"version":1,"times":{"all":1.5,"worker:a":2}}', "").times == {
        "all": 1.5,
        "worker:a": 2,
    }


@pytest.mark.parametrize("most", [4, 1000])
@pytest.mark.parametrize("seed", range(20))
def test_in_any_order_marks_void_all_that_is_older_and_nothing_made_with_knowledge_of_them(
    monkeypatch, seed, most
):
    monkeypatch.setattr(evictions, "MAX_MARKS", most)
    chance, kernels = random.Random(seed), [kernel(f"K{number}") for number in range(8)]
    subjects = [*map(subject_of, kernels), worker_subject("a"), worker_subject("b"), EVERYTHING]
    marks, known = [(chance.choice(subjects), chance.randrange(1, 100)) for _ in range(12)], Evictions()
    for subject, at in marks:
        known = Evictions.decode((known | Evictions({subject: at})).encode(), "")
    assert len(known.times) <= most + 1 and all(known.includes(Evictions({one: at})) for one, at in marks)
    for action in kernels:
        own = {subject_of(action), worker_subject("a"), EVERYTHING}
        latest = max((at for subject, at in marks if subject in own), default=0)
        assert not latest or known.about(action).voids(latest - 0.5, ["a"])
        assert not known.about(action).voids(latest, ["a"]) or most == 4
        # However far behind its host's clock is.
        _, made_at = Reading(known, 0).for_action(action)
        assert not known.about(action).voids(made_at, ["a", "b"])
        assert known.following([subject_of(action)], 1e12).about(action).voids(1e12, [])
