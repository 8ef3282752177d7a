"""Imports point one way, and each pass has a file with its name."""

import ast
import graphlib
import re
from pathlib import Path

from bf16lower_passes import declarations

ROOT = Path(__file__).parents[1]
PASSES = "bf16lower_passes"
# From the bottom up. A module may import from its own layer and from those before it.
LAYERS = [
    ["bf16lower_kernels"],
    [PASSES],  # Its top-level modules, but for those that are named below.
    [f"{PASSES}.ir"],
    [f"{PASSES}.analysis"],
    [f"{PASSES}.sensitivity"],
    [f"{PASSES}.rewrites"],
    [f"{PASSES}.transforms"],
    [f"{PASSES}.pipeline", f"{PASSES}.report", f"{PASSES}.check"],
    ["bf16lower._compat", "bf16lower._warnings", "bf16lower._numerics"],
    ["bf16lower._lowering"],
    ["bf16lower._jitting"],
    ["bf16lower._check"],
    ["bf16lower._driver"],
    ["bf16lower._launcher", "bf16lower.__main__"],
    ["bf16lower_tools"],
]


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts[1:]).removesuffix(".__init__")


FILES = {
    module_name(path): path
    for folder in ("kernels", "passes", "python", "tools")
    for path in (ROOT / folder).rglob("*.py")
}


def imports_of(path):
    """Those of this project, in functions too."""
    names = set()
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            members = (f"{node.module}.{alias.name}" for alias in node.names)
            names.update(member if member in FILES else node.module for member in members)
    return names & FILES.keys()


IMPORTS = {name: imports_of(path) for name, path in FILES.items()}
EDGES = [(name, other) for name, others in IMPORTS.items() for other in sorted(others)]
PASS_MODULES = {
    f"{PASSES}.transforms.{each.family}.{each.stem}"
    for each in (*declarations.PASSES, declarations.ShrinkLayers)
    if each is not declarations.Pipeline
}


def layer(name):
    found = [
        number
        for number, packages in enumerate(LAYERS)
        if any(f"{name}.".startswith(f"{package}.") for package in packages)
    ]
    return max(found, default=len(LAYERS))  # `bf16lower` itself only gathers the public names.


def test_each_pass_is_in_a_file_with_its_name():
    assert PASS_MODULES - FILES.keys() == set()
    assert [name for name in PASS_MODULES if FILES[name].name == "__init__.py"] == []


def test_there_is_no_import_cycle():
    assert len(list(graphlib.TopologicalSorter(IMPORTS).static_order())) == len(FILES)


def test_no_import_points_up():
    assert [(name, other) for name, other in EDGES if layer(other) > layer(name)] == []


def test_no_pass_imports_another():
    assert [(name, other) for name, other in EDGES if other in PASS_MODULES] == []


def test_no_family_of_passes_imports_another():
    def owner(name):
        return name.split(".")[2] if name.startswith(f"{PASSES}.transforms.") else None

    between = [(a, b) for a, b in EDGES if owner(a) and owner(b) and owner(a) != owner(b)]
    assert between == []


def test_the_tool_imports_no_private_module_of_the_library():
    from_tool = [other for name, other in EDGES if name.startswith("bf16lower_tools")]
    assert [other for other in from_tool if other.startswith("bf16lower._")] == []


def private_attributes(path):
    """Those that it takes from something other than `self`."""
    nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
    taken = (n for n in nodes if isinstance(n, ast.Attribute) and ast.unparse(n.value) != "self")
    return {node.attr for node in taken if re.match("_[a-z]", node.attr)}


def test_jaxs_private_names_are_all_in_compat_and_all_verified():
    from bf16lower import _compat

    library = {name: path for name, path in FILES.items() if name.split(".")[0] == "bf16lower"}
    compat = [library.pop(name) for name in FILES if name.startswith("bf16lower._compat")]
    text = "".join(path.read_text(encoding="utf-8") for path in library.values())
    assert "jax._src" not in text
    ours = set(re.findall(r"(?:self\.|def )(_\w+)", text)) | {"_getframe", "_run_module_as_main"}
    assert {name for path in library.values() for name in private_attributes(path)} <= ours
    tables = _compat.PRIVATE_NAMES, _compat.PMAP_NAMES, _compat.LOOP_NAMES
    verified = set(re.findall(r"\w+", repr(tables)))
    used = {name for path in compat for name in private_attributes(path)}
    assert used - verified == {"_real", "_replace"}  # Ours, and Python's.


def test_the_files_that_the_developers_page_names_exist():
    root = Path(__file__).parents[1]
    folders = ("python", "passes", "kernels", "tools", "tests", "benchmarks")
    files = [path.as_posix() for folder in folders for path in (root / folder).rglob("*.py")]
    named = re.findall(r"`([\w/]+\.py)`", (root / "docs" / "development.md").read_text("utf-8"))
    missing = [name for name in named if not any(f.endswith(f"/{name}") for f in files)]
    assert named and not missing
