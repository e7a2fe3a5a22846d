"""The demo tree, and a reader for the output root of any tree."""

from farm.simulator.demo_tree import write_demo_tree


def contents(root):
    """An output root's kernels, lists and index, by path."""
    files = (path for path in root.rglob("*") if path.is_file())
    named = {str(path.relative_to(root)): path for path in files}
    return {
        name: path.read_bytes()
        for name, path in named.items()
        if not name.startswith((".farm", "build_logs"))
    }


class Demo:
    """Thirty kernels in all; `flags` selects the fifteen of one SOC."""

    def __init__(self, folder):
        write_demo_tree(folder)
        self.tree = folder
        self.sources = folder / "build/tbe/ascendc"
        self.root = folder / "build/simulated/ascend910b/bin"
        self.flags = ["--simulate", "--tree", folder, "--soc", "ascend910b"]

    def edit(self, name, line):
        """Appends a line to a source, such as "add/add.cpp", and to its original."""
        folder, _, file = name.partition("/")
        for path in (self.sources / name, *self.tree.glob(f"*/{folder}/op_kernel/{file}")):
            path.write_text(f"{path.read_text()}{line}\n")
