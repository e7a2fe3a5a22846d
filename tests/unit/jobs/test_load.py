import itertools
import random

import pytest

from farm.errors import InputError
from farm.jobs import inputs
from farm.jobs.load import load_jobs
from farm.jobs.schema import substitute
from tests.job_files import TESTS, program, write_jobs

AWKWARD = ["{a}", "{{b}}", "{", "}", "$", "${HOME}", " ", "'", '"', "\\1", "*", "[x]", "é", "-", "{sandbox}"]


@pytest.fixture
def load(tmp_path):
    def load(*jobs, only=()):
        tables = ({"name": "j", "command": ["true"]} | job for job in jobs)
        return load_jobs(write_jobs(tmp_path / "jobs.toml", *tables), only)

    for folder in ("src", "t/[x]", "t/y/z", ".git", "old/.farm/jobs"):
        program(tmp_path / folder, "gen.py", "")
    return load


def awkward(rng):
    return "".join(rng.choices(AWKWARD, k=rng.randrange(5)))


@pytest.mark.parametrize(
    "text",
    ["${a}", "${a:-x}", "awk '{ print }'", "{print $1}", "-exec rm {} +", "*.{c,h}", '{"a":{"b":1}}', "a{2}"],
)
def test_other_languages_keep_their_braces(text):
    assert substitute(text, {"a": "no"}) == text


@pytest.mark.parametrize("seed", range(10))
def test_a_value_is_put_in_once_and_exactly(seed):
    rng = random.Random(seed)
    for _ in range(200):
        values = {"a": awkward(rng), "b": awkward(rng)}
        meanings = {
            "{a}": values["a"],
            "{b}": values["b"],
            "{{a}}": "{a}",
            "${b}": "${b}",
            " x": " x",
            "{}": "{}",
        }
        pieces = rng.choices(list(meanings), k=6)
        assert substitute("".join(pieces), values) == "".join(meanings[piece] for piece in pieces)


@pytest.mark.parametrize("seed", range(10))
def test_a_matrix_makes_one_job_for_each_combination(load, seed):
    rng = random.Random(seed)
    matrix = {key: [f"{n}{awkward(rng)}" for n in range(rng.randint(1, 3))] for key in "abc"}
    build = {"name": "build {a}|{b}|{c}", "matrix": matrix, "command": ["x", "{a}", "-D{b}", "{c}"]}
    jobs = load(build, {"name": "test {a}", "matrix": {"a": matrix["a"]}, "after": ["build {a}|*"]})
    builds = {job.name: job.command for job in jobs if not job.after}
    assert list(builds.values()) == [("x", a, f"-D{b}", c) for a, b, c in itertools.product(*matrix.values())]
    for job in jobs[len(builds) :]:
        assert job.after == tuple(
            name for name, command in builds.items() if f"test {command[1]}" == job.name
        )


@pytest.mark.parametrize("seed", range(10))
def test_chosen_jobs_come_after_all_that_they_wait_for(load, seed):
    rng = random.Random(seed)
    waits = {f"j{n}": [f"j{m}" for m in range(n) if rng.random() < 0.2] for n in range(15)}
    tables = [{"name": name, "after": after} for name, after in rng.sample(list(waits.items()), len(waits))]
    names = [job.name for job in load(*tables, only=["j1?"])]

    def needed(name):
        return {name}.union(*map(needed, waits[name]))

    assert set(names) == set().union(*(needed(f"j{n}") for n in range(10, 15)))
    assert all(names.index(before) < names.index(name) for name in names for before in waits[name])


def test_each_file_makes_a_job_that_can_find_it(load):
    keys = {"command": ["python3", "{file}", "{stem}"], "cwd": "{dir}", "outputs": ["./{dir}/*.bin"]}
    first, second = load({"name": "g-{dir}", "each": "t/**/gen.py", **keys})
    assert (first.name, first.inputs, first.outputs) == ("g-t-[x]", ("t/[x]/gen.py",), ("t/[[]x]/*.bin",))
    assert (second.name, second.cwd, second.command) == ("g-t-y-z", "t/y/z", ("python3", "./gen.py", "gen"))


def test_inputs_leave_out_git_and_farms_own_files(load, tmp_path):
    program(tmp_path / "old/job_logs", "result.log", "")
    assert load({"inputs": ["."]})[0].inputs == ("jobs.toml", "src/gen.py", "t/[x]/gen.py", "t/y/z/gen.py")
    (job,) = load_jobs(tmp_path / "jobs.toml", leave_out=[tmp_path / "t"])
    assert job.inputs == ("jobs.toml", "src/gen.py")


def test_a_glob_in_after_means_the_other_jobs(load):
    assert load({"name": "last", "after": ["*"]}, {"name": "a"})[-1].after == ("a",)


@pytest.mark.parametrize(
    ("job", "said"),
    [
        ({"output": ["x"]}, "output: unknown key. Did you mean outputs"),
        ({"command": "make all"}, "command: must be a list of a program"),
        ({"command": []}, "command: must be a list of a program"),
        ({"command": ["x", 3.10]}, "command, item 2: must be text or a whole number. Put it in quotes"),
        ({"command": ["a\0"]}, "command, item 1: cannot contain"),
        (
            {"command": ["{cas}"], "matrix": {"case": [1]}},
            "command: unknown placeholder {cas}. Did you mean case",
        ),
        ({"command": ["awk", "{print}"]}, "write {{print}} to keep the braces"),
        ({"command": ["{device}"]}, "command: {device} needs the key `devices`"),
        ({"env": {"N": "{cores}"}}, "env.N: {cores} needs the key `cores`"),
        ({"env": {"A=B": "x"}}, "env: 'A=B' cannot name a variable"),
        ({"outputs": ["{sandbox}/x"]}, "outputs: {sandbox} needs to be in `command`"),
        ({"outputs": "x"}, "outputs: must be a list"),
        ({"outputs": ["/etc/x"]}, "outputs: '/etc/x' leaves the job file's folder"),
        ({"inputs": ["../x"]}, "inputs: '../x' leaves"),
        ({"cwd": "{d}", "matrix": {"d": [".."]}}, "cwd: '..' leaves"),
        ({"cwd": "{file}", "each": "src/*"}, "cwd: 'src/gen.py' is a file"),
        ({"inputs": ["src/gem.py"]}, "Did you mean gen.py"),
        ({"inputs": [".git/*"]}, "never reach into .git"),
        ({"each": "**/*.rs"}, "each: '**/*.rs' matches no file"),
        ({"each": "t/**/*.py"}, "name: two jobs are named 'j'. Tell them apart with {file}"),
        ({"name": "../j"}, "cannot name its output folder"),
        ({"name": "job_logs"}, "cannot name its output folder"),
        ({"name": "j" * 200}, "cannot name its output folder"),
        ({"matrix": {"n": []}}, "matrix: n has no values"),
        ({"matrix": {"file": [1]}}, "matrix: 'file' cannot name a placeholder"),
        ({"matrix": {key: list(range(100)) for key in "abcdef"}}, "more than 5,000 jobs"),
        ({"requires": ["soc:910"]}, "requires: 'soc:910' is no label"),
        ({"memory": "lots"}, "memory: must be a size"),
        ({"memory": 16}, "memory: must be a size"),
        ({"memory": "1,5GiB"}, "memory: must be a size"),
        ({"cores": -1}, "cores: Input should be greater"),
        ({"timeout": 0}, "timeout: Input should be greater"),
        ({"on": "every_host"}, "'every-host'"),
        ({"after": ["k"]}, "after: 'k' matches no other job"),
        ({"after": ["b-{case}"]}, "write * to wait for every value"),
        ({"after": ["j"]}, "after: a cycle: j waits for j"),
    ],
)
def test_a_mistake_is_refused_with_its_file_job_and_key(load, job, said):
    with pytest.raises(InputError, match=r"jobs\.toml: job '.*j") as refusal:
        load(job)
    assert said in str(refusal.value)


def test_a_cycle_is_spelled_out(load):
    with pytest.raises(InputError, match="a waits for b waits for c waits for a"):
        load(*({"name": name, "after": [other]} for name, other in ("ab", "bc", "ca")))


def test_only_must_match_a_job(load):
    with pytest.raises(InputError, match=r"no job that matches 'biuld'. Did you mean build"):
        load({"name": "build"}, only=["biuld"])


def test_too_many_inputs_are_refused(load, monkeypatch):
    monkeypatch.setattr(inputs, "MAX_FILES_PER_JOB", 2)
    for patterns in (["**"], ["src", "t"]):
        with pytest.raises(InputError, match=r"inputs: .*Narrow"):
            load({"inputs": patterns})


@pytest.mark.parametrize("text", ["", "[job]\nname = 'j'", "[[jobs]]\nname = 'j'"])
def test_a_file_without_job_tables_says_how_to_write_one(tmp_path, text):
    (tmp_path / "jobs.toml").write_text(text)
    with pytest.raises(InputError, match=r"\[\[job\]\]|Did you mean job"):
        load_jobs(tmp_path / "jobs.toml")


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    text, file = (TESTS.parent / "configs/jobs/device-checks.toml").read_text(), tmp_path / "jobs.toml"
    (tmp_path / "probe.c").touch()
    file.write_text(text)
    clean = load_jobs(file)
    file.write_text(text, "utf-8-sig", newline="\r\n")
    assert load_jobs(file) == clean
