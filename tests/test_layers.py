import ast

import lhotse_chunkstore

from .support.data import ROOT

#: Each may import only from those after it.
LAYERS = ["cli", "upkeep", "migration", "manifests", "strategy", "backend", "workers", "progress", "archive", "codec"]
LAYERS += ["storage_types", "errors"]


def test_imports_point_one_way():
    checked = 0
    for path in (ROOT / "lhotse_chunkstore").glob("*/*.py"):
        layer = path.parent.name
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == 2:
                for target in [node.module] if node.module else [each.name for each in node.names]:
                    assert LAYERS.index(target.split(".")[0]) > LAYERS.index(layer), f"{path} imports {target}"
                    checked += 1
            elif isinstance(node, (ast.Import, ast.ImportFrom)) and layer in ("archive", "codec"):
                assert not {"lhotse", "torch"} & set(ast.unparse(node).replace(".", " ").split()), path
    assert checked > 50


def test_every_public_name_loads_and_is_documented():
    docs = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    for name in lhotse_chunkstore.__all__:
        assert getattr(lhotse_chunkstore, name).__doc__ and name in docs, name
