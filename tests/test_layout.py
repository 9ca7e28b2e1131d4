"""The folders show the design: imports point one way, and no folder is crowded."""

import ast
from collections import Counter
from importlib.util import resolve_name

import pytest

from support import ROOT

# Each may import only itself and those after it.
LAYERS = [
    *("cli", "experiments", "registration", "lens_adapter", "training", "importing", "exporting", "inspecting"),
    *("publishing", "evaluation", "inference", "data", "storage", "runtime", "model"),
]
MOST_FILES = 13  # in one folder, besides `__init__.py`
PACKAGE = ROOT / "hf_tinygpt"
FILES = sorted(PACKAGE.rglob("*.py"))


def imports(file):
    """The full name of everything that the file imports, inside functions too."""
    package = ".".join(file.relative_to(ROOT).parent.parts)
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def layer_of(file):
    return file.relative_to(PACKAGE).parts[0].removesuffix(".py")


def test_every_file_is_in_a_layer():
    assert set(map(layer_of, FILES)) == {*LAYERS, "__init__", "__main__"}


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down(layer):
    allowed = {*LAYERS[LAYERS.index(layer) :], "__version__"}
    upward = [
        f"{file.relative_to(PACKAGE)} imports {name}"
        for file in FILES
        if layer_of(file) == layer
        for name in imports(file)
        if name.partition(".")[0] == "hf_tinygpt" and name.partition(".")[2].partition(".")[0] not in allowed
    ]
    assert upward == []


def test_no_folder_is_crowded():
    counts = Counter(file.parent.relative_to(ROOT).as_posix() for file in FILES if file.name != "__init__.py")
    assert {folder: count for folder, count in counts.items() if count > MOST_FILES} == {}


def test_the_package_patches_nothing_with_mock():
    assert [file.name for file in FILES for name in imports(file) if "mock" in name.split(".")] == []
