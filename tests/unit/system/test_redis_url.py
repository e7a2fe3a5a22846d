import random
from urllib.parse import quote

import pytest

from farm.errors import InputError
from farm.system.redis_client import RedisClient
from farm.system.redis_url import connection_options

TUNING = ["decode_responses=True", "protocol=3", "socket_timeout=1", "retry_on_timeout=1", "encoding=gbk"]


@pytest.mark.parametrize("seed", range(20))
def test_only_the_server_and_the_login_are_taken_from_a_url(seed):
    chance = random.Random(seed)
    password, database = "".join(chance.choices("a1@/?#&%+ 密", k=8)), chance.randrange(16)
    options = "&".join(chance.sample(TUNING, chance.randrange(len(TUNING))))
    found = connection_options(f"redis://me:{quote(password, safe='')}@hub:7/{database}?{options}")
    assert found == {"username": "me", "password": password, "host": "hub", "port": 7, "db": database}


def test_celerys_word_for_checking_certificates_is_understood():
    client = RedisClient("rediss://hub/0?ssl_cert_reqs=CERT_REQUIRED", 0)
    assert client.redis.connection_pool.make_connection().cert_reqs.name == "CERT_REQUIRED"


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("redis://:xyzzy@hub/0?virtual_host=2", "unknown option 'virtual_host'"),
        ("redis://:xyzzy@hub/0?ssl=true", "start it with rediss://"),
        ("redis://hub/0?password=a&xyzzy=1", "percent-encoded"),
        ("redis://:xyzzy@hub/farm", "not a valid Redis URL"),
        ("rediss://:xyzzy@hub/0?ssl_unknown=1", "not a valid Redis URL"),
    ],
)
def test_what_would_lead_to_another_place_than_was_meant_is_refused(url, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        RedisClient(url, 0)
    assert "xyzzy" not in str(refusal.value)
