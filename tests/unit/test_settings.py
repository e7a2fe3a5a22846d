import os
import re
import socket
from pathlib import Path

import pytest

from farm.errors import InputError
from farm.settings import Settings, load_settings
from tests.harness import unavailable
from tests.unit.cann_trees import write

PROJECT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("FARM_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "below").mkdir()
    monkeypatch.chdir(tmp_path / "below")
    return tmp_path / "farm.toml"


def test_flags_go_over_variables_which_go_over_the_file(file, monkeypatch):
    file.write_text("threads = 1\nslots = 1\ntimeout = 1\n")
    monkeypatch.setenv("FARM_SLOTS", "2")
    monkeypatch.setenv("FARM_TIMEOUT", "2")
    settings = load_settings(timeout=3, slots=None)
    assert (settings.threads, settings.slots, settings.timeout) == (1, 2, 3)


def test_a_trees_file_adds_to_those_of_the_user_and_above_it_but_not_to_another_projects(file, tmp_path):
    texts = {
        tmp_path / "farm": 'redis_url = "redis://hub"\nthreads = 1\nslots = 1\ntimeout = 1\nscratch = "s"',
        tmp_path: "threads = 2\nslots = 2\ntimeout = 2",
        tmp_path / "below": "slots = 3\ntimeout = 3",
        (tree := tmp_path / "tree"): 'timeout = 4\nredis_url = ""',
    }
    for folder, text in texts.items():
        write(folder / "farm.toml", text)
    settings = load_settings(tree)
    assert (settings.board_url, settings.scratch) == ("redis://hub", tmp_path / "farm/s")
    assert (settings.threads, settings.slots, settings.timeout) == (2, 2, 4)
    assert load_settings().slots == 3
    write(tree / "farm.toml", "local = true")
    assert load_settings(tree).board_url is None
    file.write_text("threads = 0")
    with pytest.raises(InputError, match=f"{file}: threads"):
        load_settings(tree)


@pytest.mark.parametrize(
    ("variables", "holder"),
    [
        ({"LOGNAME": "engineer"}, "engineer"),
        ({"LOGNAME": "root"}, f"root@{socket.gethostname()}"),
        ({"LOGNAME": "root", "CI": "true"}, "ci"),
        ({"CI": "true", "FARM_USER": "release"}, "release"),
    ],
)
def test_whose_share_a_build_uses(monkeypatch, variables, holder):
    for name, value in ({"CI": "", "JENKINS_URL": ""} | variables).items():
        monkeypatch.setenv(name, value)
    assert load_settings().share_holder == holder


@pytest.mark.parametrize(
    ("store", "stays"),
    [(None, False), ("redis://:a@hub:1/1", False), ("redis://hub:12/0", True), ("s3://cache/farm", True)],
)
def test_a_local_build_keeps_a_store_and_its_limit_unless_they_are_the_farms(store, stays):
    settings = load_settings(redis_url="redis://hub:1/0", store=store, store_limit=1000, local=True)
    assert (settings.store_is_shared, settings.store_limit == 1000) == (stays, stays)


def test_variables_give_lists_sizes_and_tables(monkeypatch):
    for name, value in {
        "SOCS": "Ascend910B1, MySoc",
        "MEMORY": "2GiB",
        "PROBES": '{"gpu": ["true"]}',
        "STORE": "",
    }.items():
        monkeypatch.setenv(f"FARM_{name}", value)
    settings = load_settings()
    assert (settings.socs, settings.memory, settings.probes) == (
        ["ascend910b", "mysoc"],
        2 << 30,
        {"gpu": ["true"]},
    )
    assert settings.store is None


def test_a_file_saved_on_windows_reads_the_same_and_its_paths_start_from_it(file):
    file.write_bytes(b'\xef\xbb\xbf# mine\r\nstore = "kept"\r\nextra_inputs = ["inc"]\r\n')
    settings = load_settings()
    assert (settings.store_place, settings.extra_inputs) == (str(file.parent / "kept"), [file.parent / "inc"])


def test_values_may_be_written_as_in_variables(file):
    file.write_text('home = ""\nlog_level = "INFO"\nextra_inputs = "a, b"\n')
    settings = load_settings()
    assert (settings.home, settings.log_level) == (Settings().home, "info")
    assert settings.extra_inputs == [file.parent / "a", file.parent / "b"]


def test_a_bad_flag_is_named_as_it_is_typed():
    with pytest.raises(InputError, match=r"^--threads: "):
        load_settings(threads=0)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("keepgoing = true", "keepgoing: unknown key. Did you mean keep_going?"),
        ("slots = 0", "slots: Input should be greater than or equal to 1"),
        ("slots = ", "not valid TOML"),
        ("#" * (2 << 20), "larger than 1 MiB"),
        ('redis_url = "http://:hunter2@host"', "must start with redis://"),
    ],
    ids=["key", "value", "syntax", "size", "url"],
)
def test_a_mistake_names_the_file_and_the_cause_but_no_secret(file, text, said):
    file.write_text(text)
    with pytest.raises(InputError) as error:
        load_settings()
    assert str(file) in str(error.value) and said in str(error.value) and "hunter2" not in str(error.value)


def test_the_example_shows_the_defaults_and_its_comments_are_valid(file):
    example = (PROJECT / "configs/farm.toml").read_text()
    file.write_text(example)
    assert load_settings().model_dump() == Settings().model_dump()
    file.write_text(re.sub(r"(?m)^# (\w+ = )", r"\1", example))
    assert load_settings().model_fields_set == set(Settings.model_fields)


def test_the_reference_has_every_setting():
    reference = (PROJECT / "docs/reference/settings.md").read_text()
    assert [name for name in Settings.model_fields if f"| `{name}` |" not in reference] == []


def test_a_strangers_file_in_a_public_folder_is_passed_over(file):
    if os.getuid():
        unavailable("only root can give a file away")
    file.write_text("threads = 3")
    os.chown(file, 12345, 12345)
    assert load_settings().threads == 3
    file.parent.chmod(0o1777)
    assert load_settings().threads is None


@pytest.mark.parametrize(
    "url",
    [
        "redis:/:xyzzy@host:6379/0",
        "redis//:xyzzy@host:6379/0",
        "rediss:user:xyzzy@host",
        "REDIS://:xyzzy@host",
        " redis://:xyzzy@host",
        "redis:/:plugh,xyzzy@host",
        "user:xyzzy@host:6379/0",
        "https://user:xyzzy@host/bucket",
        "s3:/cache/xyzzy",
        "s3//cache/xyzzy",
    ],
)
@pytest.mark.parametrize("setting", ["store", "cache_from"])
def test_a_broken_url_is_no_folder_and_its_password_is_not_shown(tmp_path, monkeypatch, setting, url):
    (file := tmp_path / "farm.toml").write_text(
        f"{setting} = {[url] if setting == 'cache_from' else repr(url)}"
    )
    monkeypatch.setenv("FARM_CONFIG", str(file))
    with pytest.raises(InputError, match=f"farm.toml: {setting}: looks like a URL") as raised:
        load_settings()
    assert "xyzzy" not in str(raised.value) and "plugh" not in str(raised.value)
    file.write_text(f"{setting} = './a:b@c'")
    assert load_settings()
