import random

import pytest
from pydantic import ValidationError

from farm.action import Action, Inputs, digest_of

BASE = {"kind": "compile", "name": "K", "args": ("asc_opc",), "inputs": digest_of(b"")}


def random_fields(chance):
    def table(values):
        return {name: chance.choice(values) for name in chance.sample("abc", chance.randrange(3))}

    def words():
        return tuple(chance.choices(["a", "b", "a b", "ab"], k=chance.randrange(3)))

    tables = {name: table(["", "a", "b"]) for name in chance.sample(["texts", "env", "notes"], 1)}
    lists = {name: words() for name in chance.sample(["args", "outputs", "fingerprint"], 1)}
    return BASE | tables | lists | {"watched": table([digest_of(b"1"), digest_of(b"2")])}


@pytest.mark.parametrize("seed", range(3))
def test_keys_are_equal_exactly_when_actions_are(seed):
    chance = random.Random(seed)
    by_key = {}
    for _ in range(1000):
        fields = random_fields(chance)
        action = Action(**fields)
        backwards = {k: dict(reversed(v.items())) if isinstance(v, dict) else v for k, v in fields.items()}
        assert Action(**backwards).key == Action.model_validate_json(action.encode()).key == action.key
        assert by_key.setdefault(action.key, action) == action
        assert action.cache_keys.exact == action.key
        assert (action.cache_keys.unopened == action.key) == (not action.watched)


def test_the_form_of_a_key_is_fixed_since_stores_outlast_releases():
    assert Action(**BASE).encode() == (
        b'{"args":["asc_opc"],"inputs":"%s","kind":"compile","name":"K"}' % digest_of(b"").encode()
    )


@pytest.mark.parametrize("path", ["", "/etc/passwd", "../x", "a/../../x", "a//b", "a/./b", "a\0"])
def test_no_path_leaves_its_sandbox(path):
    with pytest.raises(ValidationError):
        Inputs(folders=(path,))
    with pytest.raises(ValidationError):
        Action(**BASE, texts={path: ""})
