"""Divides a tree's cells into rounds. A tree has one `build` folder, so its rounds follow each other."""

from dataclasses import dataclass

from farm.nightly.config import TOOLKIT, TreeConfig
from farm.settings import for_soc

# In a run, this holds a folder for each round of a tree that has several.
PACKAGES = "packages"


@dataclass(frozen=True, eq=False)
class Round:
    """The cells that are prepared, built and packaged before their tree is used for others."""

    tree: TreeConfig
    toolkit: str | None
    socs: list[str]
    has_package: bool

    @property
    def label(self) -> str:
        """What reports call the tree with this toolkit."""
        return f"{self.tree.label}@{self.toolkit}" if self.tree.toolkits else self.tree.label

    @property
    def is_whole_tree(self) -> bool:
        """Whether this is the tree's only round. If so, its package is made last, in the run's own folder."""
        return not (self.tree.toolkits or self.tree.is_packaged_by_soc)

    @property
    def package_scope(self) -> str:
        return self.scope(self.socs[0]) if self.tree.is_packaged_by_soc else self.label

    @property
    def package_path(self) -> str:
        """Where jobs get its package. Unless it is the whole tree, the run has it there too."""
        soc = f"/{self.socs[0]}" if self.tree.is_packaged_by_soc else ""
        return f"{PACKAGES}/{self.label}{soc}"

    @property
    def package_step(self) -> str:
        return f"package {self.package_scope}"

    @property
    def steps(self) -> list[str]:
        """Those that jobs can wait for."""
        return [*map(self.kernels_step, self.socs), *[self.package_step] * self.has_package]

    def scope(self, soc: str) -> str:
        return f"{self.label}:{soc}"

    def kernels_step(self, soc: str) -> str:
        return f"kernels {self.scope(soc)}"

    def expand_command(self, command: list[str] | None, soc: str) -> list[str]:
        return [TOOLKIT.sub(lambda _: self.toolkit or "", word) for word in for_soc(command or [], soc)]


def rounds_of(tree: TreeConfig) -> list[Round]:
    groups = [[soc] for soc in tree.socs] if tree.is_packaged_by_soc else [tree.socs]
    toolkits: list[str | None] = [*tree.toolkits] or [tree.toolkit]
    return [
        Round(tree, toolkit, socs, bool(tree.package or tree.command))
        for toolkit in toolkits
        for socs in groups
    ]
