#!/usr/bin/env python3
"""Checks that imports run one way in the libraries, and that folders stay small."""

import graphlib
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MAX_FILES = 12
# Each layer imports only from the layers before it.
LAYERS = {
    "kernels/src": "number tile reduce rules step matrix ops packed custom",
    "crates/cubestep/src": (
        "backend dtype error check tensor plan runtime step rules recipe checkpoint ops optimizer "
        "packed custom adapter"
    ),
    "crates/cubestep-burn/src": "error tensors walk config optimizer learner packed sharded",
    "crates/cubestep-candle/src": "error memory config optimizer",
    "crates/cubestep-foreign/src": "error server device cpu cuda",
    "crates/cubestep-python/src": "error device dlpack recipe loan optimizer",
    "crates/cubestep-mpi/src": "error shares ranks exchange model optimizer config",
}

Module = tuple[str, ...]


def paths(tree: str) -> Iterator[list[str]]:
    """The paths in the tree of a `use`, such as `a::{b, c::{d, e}}`."""
    prefixes = [""]
    for text, end in re.findall(r"([^{},]*)([{},]|$)", tree):
        if end == "{":
            prefixes.append(prefixes[-1] + text.strip())
        elif text.strip():
            yield (prefixes[-1] + text.split()[0]).split("::")
        if end == "}":
            prefixes.pop()


class Crate:
    def __init__(self, source: Path) -> None:
        self.code: dict[Module, str] = {}
        for file in source.rglob("*.rs"):
            parts = file.relative_to(source).with_suffix("").parts
            module = parts[:-1] if parts[-1] in ("mod", "lib") else parts
            # In a file's unit tests, `super` is the file itself.
            text = file.read_text().replace("    use super::*;\n", "")
            self.code[module] = re.sub(r'//.*|"[^"\n]*"|\(in [\w:]+\)', "", text)

    def imports(self, module: Module) -> Iterator[list[str]]:
        """The paths that a module uses. What it only re-exports does not count."""
        code = re.sub(r"\bpub(\([^)]*\))? use [^;]*;", "", self.code[module])
        for tree in re.findall(r"\buse ([^;]*);", code):
            yield from paths(tree)
        # A macro's `$crate` is a path of whoever calls the macro.
        rest = re.sub(r"\buse [^;]*;|\$crate", "", code)
        for path in re.findall(r"\b(?:crate|super)(?:::\w+)+", rest):
            yield path.split("::")

    def resolve(self, module: Module, path: list[str]) -> Module | None:
        """The module that defines what `module` calls `path`, or None if another crate does."""
        if path[0] not in ("crate", "super", "self") and (*module, path[0]) not in self.code:
            return None
        for name in path:
            if name in ("crate", "super"):
                module = module[:-1] if name == "super" else ()
            elif (*module, name) in self.code:
                module = (*module, name)
            elif name != "self":
                return self.behind_reexport(module, name)
        return module

    def behind_reexport(self, module: Module, name: str) -> Module | None:
        trees = re.findall(r"\bpub(?:\([^)]*\))? use ([^;]*);", self.code[module])
        for path in (path for tree in trees for path in paths(tree) if path[-1] == name):
            return self.resolve(module, path)
        return module


def faults(folder: str, layers: list[str]) -> Iterator[str]:
    source = ROOT / folder
    for directory in [source, *filter(Path.is_dir, source.rglob("*"))]:
        if (count := len(list(directory.glob("*.rs")))) > MAX_FILES:
            yield f"{directory.relative_to(ROOT)} has {count} files, and may have {MAX_FILES}"

    crate = Crate(source)
    if unknown := {module[0] for module in crate.code if module} - set(layers):
        yield f"{folder} has layers that this script does not list: {sorted(unknown)}"
        return
    # For each folder, what each of its files and subfolders imports from the others.
    graphs: dict[Module, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for module in filter(None, crate.code):
        for path in crate.imports(module):
            target = crate.resolve(module, path)
            if target is None or target == module:
                continue
            if not target or layers.index(target[0]) > layers.index(module[0]):
                yield f"{folder}/{'/'.join(module)} imports {'::'.join(path)} from a later layer"
            ours, theirs = (*module, "mod"), (*target, "mod")
            depth = next(i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b)
            graphs[module[:depth]][ours[depth]].add(theirs[depth])
    for parent, graph in graphs.items():
        try:
            graphlib.TopologicalSorter(graph).prepare()
        except graphlib.CycleError as error:
            cycle = " -> ".join(reversed(error.args[1]))
            yield f"{folder}/{'/'.join(parent)} has an import cycle: {cycle}"


def main() -> None:
    found = [fault for folder, layers in LAYERS.items() for fault in faults(folder, layers.split())]
    sys.exit("\n".join(found) or None)


if __name__ == "__main__":
    main()
