"""The pure rules against what upstream's scripts made of the real trees. Nothing is compiled."""

import hashlib
import json
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from farm.cann.check.predict import PredictedSupportInfo
from farm.cann.names import INDEX_NAME
from farm.cann.output.index import build_index
from farm.cann.output.lists import operator_list
from farm.cann.plan.command_lists import emit_commands, listed_args, plan_from_commands
from farm.cann.plan.invocation import parse_invocation
from farm.cann.plan.plan import plan_builds
from farm.cann.tree import find_tree
from farm.cli import check
from tests.corpus import unpack_entry

# For each entry: operators with kernels, kernels, and the thread split that upstream used.
ENTRIES = {
    "math-ascend950": (233, 2127, 2),
    "nn-ascend910b": (191, 906, None),
    "cv-ascend950": (40, 166, None),
}


@pytest.fixture(scope="module", params=ENTRIES)
def entry(request, corpus_folder, tmp_path_factory):
    home = tmp_path_factory.mktemp("entry") / "work"
    unpack_entry(corpus_folder, request.param, home, "--with-commands")
    [plan] = plan_builds(find_tree(home / "tree"), [], [])
    return SimpleNamespace(name=request.param, home=home, plan=plan, root=plan.tree.output_root(plan.soc))


def commands_in(folder):
    """Each pair of lines, with the shard's name and entries in place of its path."""
    files = [(folder / name).read_text().splitlines() for name in ("opc_cmd.sh", "out_cmd.sh")]
    pairs = []
    for lines in zip(*files, strict=True):
        shard = Path(shlex.split(lines[1])[2])
        document = json.loads(shard.read_text())
        if document["op_list"]:
            words = [shlex.split(line.replace(str(shard), shard.name)) for line in lines]
            pairs.append((words, [(key, json.dumps(document[key])) for key in sorted(document)]))
    return sorted(pairs)


def test_the_plan_has_every_operator_and_kernel(entry):
    operators = entry.plan.operators
    assert (len(operators), sum(len(operator.kernels) for operator in operators)) == ENTRIES[entry.name][:2]
    assert [warning.split()[0] for warning in entry.plan.warnings] == ["Aipp"] * entry.name.startswith("cv")


def test_emitted_commands_are_upstreams(entry, tmp_path):
    emit_commands(entry.plan, entry.root, tmp_path, ENTRIES[entry.name][2], {})
    assert commands_in(tmp_path) == commands_in(entry.root / "opc_cmd")


def test_upstreams_commands_give_the_same_operators_as_the_tree(entry):
    [(plan, root)] = plan_from_commands(entry.root, None)
    assert (plan.tree, plan.soc, plan.warnings, root) == (entry.plan.tree, entry.plan.soc, [], entry.root)
    assert {one.type: one for one in plan.operators} == {one.type: one for one in entry.plan.operators}


def test_every_one_of_upstreams_calls_is_understood(entry):
    commands = entry.root / "opc_cmd/opc_cmd.sh"
    calls = [parse_invocation(args, commands.parent) for args in listed_args(commands)]
    assert len(calls) == len(commands.read_text().splitlines())


@pytest.fixture(scope="module")
def recorded_root(entry):
    """An output root with each kernel's recorded JSON, and the lists and index that we make of them."""
    root, soc = entry.home / "recorded-root", entry.plan.soc
    empty = hashlib.sha256().hexdigest().encode()
    (root / "config" / soc).mkdir(parents=True)
    for operator in entry.plan.operators:
        record = json.loads((entry.home / f"recorded/{operator.script.stem}.json").read_text())
        kernels = record["kernels"].values()
        files = {f"{stem}.json": text.encode() for one in kernels for stem, text in one["files"].items()}
        (root / soc / operator.folder).mkdir(parents=True)
        for name, data in files.items():
            (root / soc / operator.folder / name).write_bytes(data.replace(b"@SHA@", empty))
            (root / soc / operator.folder / name).with_suffix(".o").touch()
        names = [kernel.name for kernel in operator.kernels]
        listing = operator_list(operator.type, soc, operator.folder, names, files)
        (root / "config" / soc / f"{operator.list_name}.json").write_bytes(listing)
    (root / "config" / soc / INDEX_NAME).write_bytes(build_index(root, soc).data)
    return root


def test_lists_and_index_are_upstreams(entry, recorded_root):
    made = {path.name: path.read_bytes() for path in recorded_root.glob("config/*/*")}
    expected = {path.name: path.read_bytes() for path in entry.home.glob("expected/config/*/*")}
    assert [name for name in made | expected if made.get(name) != expected.get(name)] == []


def test_the_forecast_agrees_with_the_compiler(entry, recorded_root):
    def judged(support):
        modes = [
            support.get(mode) for mode in ("simplifiedKeyMode", "optionalInputMode", "optionalOutputMode")
        ]
        return "simplifiedKey" in support, modes

    for operator in entry.plan.operators:
        for kernel in operator.kernels:
            recorded = json.loads(
                (recorded_root / operator.soc / operator.folder / f"{kernel.name}.json").read_text()
            )
            forecast = PredictedSupportInfo(kernel)
            assert judged(forecast.support_info()) == judged(recorded["supportInfo"]), kernel.name
            assert forecast.refusal() is None


def test_check_passes_a_sound_build_and_foresees_its_index(entry, recorded_root):
    args = ["--tree", str(entry.plan.tree.root), "--output", str(recorded_root), "--json"]
    result = CliRunner().invoke(check.command, args, catch_exceptions=False)
    foreseen = [one["message"] for one in json.loads(result.stdout)["findings"] if one["kind"] == "index"]
    types = {operator.folder: operator.type for operator in entry.plan.operators}
    assert result.exit_code == 0
    assert (
        foreseen == [text for _, text in build_index(recorded_root, entry.plan.soc, types=types).faults] != []
    )
