"""A made-up operator repository with real cmake."""

import json
import shutil
from pathlib import Path

from farm.simulator import tree_files
from farm.simulator.tree_files import binary_json, entry, key_ini
from tests.harness import git
from tests.toolkit import Toolkit
from tests.trees import contents
from tests.unit.cann_trees import append, write

SOC = "ascend950"
CONFIG = "scripts/kernel/binary_config/ascendc_config.json"
OPBASE_HEADER = "third_party/opbase/pkg_inc/op_common/atvoss/elewise.h"
ADD_TILING = "math/add/op_host/add_tiling.cpp"
ADD_DEFINITION = "math/add/op_host/add_def.cpp"
ABS_CONFIG = f"math/abs/op_host/config/{SOC}"


def operator_files(name, *includes):
    return {
        f"math/{name}/op_host/{name}_def.cpp": f"OP_ADD({name.title()}) float16\n",
        f"math/{name}/op_host/{name}_tiling.cpp": f"// The tiling of {name}\n",
        f"math/{name}/op_kernel/{name}.cpp": "".join(
            f'#include "{one}"\n' for one in (f"{name}.h", *includes)
        ),
        f"math/{name}/op_kernel/{name}.h": f"// {name}\n",
    }


def options(**by_soc):
    return [{"name": "Add", "compute_units": [soc], "options": text} for soc, text in by_soc.items()]


SOURCES = {
    **operator_files("add", "atvoss/elewise.h", "../inc/util.h", "optional.h"),
    **operator_files("abs"),
    "math/add/op_kernel/optional.h": "// The simulator goes on without a header that is missing.\n",
    f"{ABS_CONFIG}/abs_binary.json": binary_json("Abs", [entry("Abs_listed")]),
    f"{ABS_CONFIG}/abs_simplified_key.ini": key_ini("Abs"),
    "scripts/util/tree_files.py": Path(tree_files.__file__).read_text(),
    "common/inc/op_kernel/util.h": "// util\n",
    "common/src/shared.cpp": "// Host code for all\n",
    OPBASE_HEADER: "// elewise\n",
    "scripts/kernel/binary_config/all_ops_impl_mode.ini": "",
    CONFIG: options(ascend950="-DNEW_CHIP", ascend910b="-DOLD_CHIP"),
}


def checkout_toolkit(site):
    """It has the header that the repository's host code reads."""
    (toolkit := Toolkit(site.folder / "cann")).install("9.1.0", "float16")
    return toolkit


class Checkout:
    def __init__(self, root, like=None):
        self.root, self.build = root, root / "build"
        template = like.root if like else Path(__file__).with_name("programs") / "operator-repository"
        shutil.copytree(template, root, symlinks=True, ignore=shutil.ignore_patterns("build"))
        self.change({} if like else SOURCES)

    def change(self, files):
        """None deletes a file or folder."""
        for name, content in files.items():
            path = self.root / name
            if content is not None:
                write(path, content)
            elif path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()

    def events(self):
        """What cmake has done since the last call: "configure", or "compile NAME" for the tiling library."""
        lines = (self.build / "events").read_text().splitlines()
        (self.build / "events").write_text("")
        return lines

    def runs(self):
        """The targets that have run since the last call."""
        lines = (self.build / "runs").read_text().splitlines()
        (self.build / "runs").write_text("")
        return lines

    def named_as_ops_nn(self):
        lists = self.root / "CMakeLists.txt"
        lists.write_text(lists.read_text().replace("PKG_NAME math", "PKG_NAME nn"))

    def configured(self):
        return {script.stem for script in self.build.glob("tbe/dynamic/*.py")}

    def published(self, soc=SOC):
        """The types in the index, which must be those that have a folder."""
        types = set(json.loads((self.output(soc) / f"config/{soc}/binary_info_config.json").read_text()))
        assert {name.lower() for name in types} == {path.name for path in (self.output(soc) / soc).iterdir()}
        return types

    def kernels(self, *names):
        files = contents(self.output() / SOC)
        return {path: data for path, data in files.items() if not names or path.partition("/")[0] in names}

    def output(self, soc=SOC):
        return self.build / "binary" / soc / "bin"

    def result(self):
        """All that preparing and building have made, without the place of the tree."""
        files = {**contents(self.build / "tbe"), **contents(self.output())}
        files.pop("opc_cmd/opc_cmd.sh", None)
        files["library"] = (self.build / "libophost_math.so").read_bytes()
        return {name: data.replace(bytes(self.root), b"") for name, data in files.items()}

    def support_info(self, kernel, soc=SOC):
        (path,) = self.output(soc).glob(f"{soc}/*/{kernel}_high_performance.json")
        return json.loads(path.read_text())["supportInfo"]


def submit(site, checkout, *flags, **more):
    return site.farm("submit", *flags, cwd=checkout.root, **more)


def prepare(site, checkout, soc=SOC, **more):
    return site.farm("prepare", "--soc", soc, cwd=checkout.root, **more)


def prepare_by_hand(site, checkout, *options, soc=SOC, project="math"):
    places = [f"-DASCEND_INSTALL_PATH={site.folder}/cann", f"-DCANN_3RD_LIB_PATH={checkout.root}/third_party"]
    needed = ["-DENABLE_BINARY=TRUE", "-DENABLE_GEN_ACLNN=ON", "-DCMAKE_BUILD_TYPE=Debug", *places]
    command = ["cmake", "-B", "build", *needed, f"-DASCEND_COMPUTE_UNIT={soc}", *options]
    site.spawn(command, checkout.root).wait()
    targets = [f"ophost_{project}", *(f"prepare_binary_compile_{one}" for one in soc.split(";"))]
    site.spawn(["cmake", "--build", "build", "--target", *targets], checkout.root).wait()


def commit(tree):
    git(tree, "init")
    write(tree / ".git/info/exclude", "/build/\n")
    git(tree, "add", "--all")
    git(tree, "commit", "--allow-empty", "-m", "work")


def edit_at_random(checkout, chance):
    folder = chance.choice(
        [*sorted(checkout.root.glob("math/*/op_kernel")), checkout.root / "common/inc/op_kernel"]
    )
    main = chance.choice(sorted(checkout.root.glob("math/*/op_kernel/*.cpp")))
    new, headers = folder / f"{chance.choice('abc')}.h", sorted(folder.glob("*.h"))
    old = chance.choice([header for header in headers if header != new and header.exists()] or [None])
    kind = chance.choice(["add", "edit", "delete", "rename", "link", "equal", "operator", "tiling"])
    if kind == "operator":
        name = chance.choice(["mul", "div"])
        exists = (checkout.root / "math" / name).exists()
        checkout.change({f"math/{name}": None} if exists else operator_files(name, "../inc/a.h"))
    elif kind == "tiling":
        append(checkout.root / ADD_TILING, f"// {chance.random()}\n")
    elif kind == "edit" and old:
        append(old, f"// {chance.random()}\n")
    elif kind == "delete" and old:
        old.unlink()
    elif not (old and old.resolve() == new):
        new.unlink(missing_ok=True)
        if kind == "rename" and old:
            old.rename(new)
        elif kind == "link" and old:
            new.symlink_to(old.name)
        else:
            new.write_text(old.read_text() if kind == "equal" and old else f"// {chance.random()}\n")
        place = "inc" if "inc" in folder.parts else folder.parent.name
        append(main, "".join(f'#include "../{place}/{path.name}"\n' for path in filter(None, (old, new))))
