"""What a developer waits for before a kernel compiles, beside the steps of upstream's `build.sh --ops`."""

import shutil
import time
from collections import Counter

from tests.bench.rig import Row, fresh_site, timed
from tests.checkouts import SOC, Checkout, checkout_toolkit, operator_files
from tests.harness import FARM
from tests.unit.cann_trees import append, write

OPERATORS = 300
SHARED_SOURCES = 12
# For each host source. Real ones take 0.7 to 2.7 s.
SOURCE_SECONDS = 0.5
KERNEL_SECONDS = 2
# In ops-cv with one operator, configuring and running the targets once take nearly 5 s with no compile.
FIXED_COSTS = f"""
execute_process(COMMAND sleep 2)
add_custom_command(TARGET gen_bin_scripts COMMAND sleep 1.5)
add_custom_command(TARGET prepare_binary_compile_{SOC} COMMAND sleep 1)
"""
# What the script does for one operator with one kernel. It configures at least twice.
SCRIPT = f"""\
rm -rf build/CMakeCache.txt build/tbe build/autogen build/binary
cmake -B build -DENABLE_BINARY=TRUE -DENABLE_GEN_ACLNN=ON -DENABLE_CUSTOM=ON -DCMAKE_BUILD_TYPE=Release \\
  -DASCEND_INSTALL_PATH=$ASCEND_HOME_PATH -DCANN_3RD_LIB_PATH=$PWD/third_party \\
  -DASCEND_COMPUTE_UNIT={SOC} -DASCEND_OP_NAME=add
for target in gen_bin_scripts ophost_math prepare_binary_compile_{SOC}; do
  cmake --build build -j $(nproc) -t $target
done
cmake build
$(cat build/binary/{SOC}/bin/opc_cmd/opc_cmd.sh) --input_param=build/tbe/config/{SOC}/add/add_binary.json
"""


def rows():
    with fresh_site() as site:
        toolkit = checkout_toolkit(site).source(site)
        slow = f'#!/bin/sh\nsleep {SOURCE_SECONDS}\nexec {shutil.which("g++")} "$@"\n'
        write(toolkit.home / "bin/g++", slow).chmod(0o755)
        ours = _repository(site.folder / "ours")
        theirs = Checkout(site.folder / "theirs", like=ours)
        submit, script = [FARM, "submit", "--soc", SOC, "Add"], ["bash", "-ec", SCRIPT]

        def until_compiling(checkout, command):
            append(checkout.root / "math/add/op_kernel/add.h", f"// {time.time()}\n")
            start = time.time()
            site.spawn(command, checkout.root).wait()
            return toolkit.log.stat().st_mtime - start

        own, other = timed(site, submit, cwd=ours.root), timed(site, script, cwd=theirs.root)
        title = f"A fresh checkout of {OPERATORS} operators: `submit` of one, over upstream's steps"
        yield Row(title, _ratio(own, other), "at most 1", own <= other)

        ours.runs()
        site.farm("prepare", cwd=ours.root)
        repeated = [name for name, count in Counter(ours.runs()).items() if count > 1]
        yield Row("Preparing all of them: targets that ran twice", str(len(repeated)), "0", not repeated)

        own, other = until_compiling(ours, submit), until_compiling(theirs, script)
        title = "A kernel edit in that whole tree: the time until it compiles, over that of upstream's steps"
        yield Row(title, _ratio(own, other), "at most 0.33, and 2 s", own <= min(2, other / 3))

        seconds = timed(site, submit, cwd=ours.root)
        yield Row(
            "`submit` of one of them, with nothing changed",
            f"{seconds:.2f} s",
            "at most 1.5 s",
            seconds <= 1.5,
        )


def _repository(root):
    checkout = Checkout(root)
    for number in range(OPERATORS - 2):
        checkout.change(operator_files(f"op{number}"))
    checkout.change({f"common/src/shared{number}.cpp": "" for number in range(SHARED_SOURCES - 1)})
    append(root / "math/add/op_kernel/add.cpp", f"// simulate: seconds={KERNEL_SECONDS}\n")
    append(root / "CMakeLists.txt", FIXED_COSTS)
    return checkout


def _ratio(own, other):
    return f"{own / other:.2f} ({own:.1f} s over {other:.1f} s)"
