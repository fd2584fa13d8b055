"""The package as it is installed: its exports, its import, and the commands that set it up."""

import ast
import importlib
import importlib.metadata
import importlib.resources
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests import reference

ROOT = Path(__file__).parent.parent
GUIDE = (ROOT / "docs" / "guide.md").read_text(encoding="utf-8")
PUBLIC = re.findall(r"^\| `(serrano_py[.\w]*)` \|", GUIDE, flags=re.MULTILINE)
PUBLIC.remove("serrano_py.numpy")  # whose names are NumPy's


def statically_bound(tree):
    """The names that a module binds where a type checker, which runs nothing, sees them."""
    for node in tree.body:
        match node:
            case ast.Import(names=aliases) | ast.ImportFrom(names=aliases):
                yield from (alias.asname or alias.name for alias in aliases)
            case ast.If(test=ast.Name(id="TYPE_CHECKING")) | ast.With():
                yield from statically_bound(node)
            case ast.ClassDef(name=name) | ast.FunctionDef(name=name):
                yield name
            case ast.AsyncFunctionDef(name=name) | ast.Assign(targets=[ast.Name(id=name)]):
                yield name


def test_the_guide_lists_the_public_modules():
    top = [*(ROOT / "serrano_py").glob("[!_]*.py"), *(ROOT / "serrano_py").glob("*/__init__.py")]
    exporting = [path for path in top if "\n__all__ = " in path.read_text(encoding="utf-8")]
    names = {path.parent.name if path.stem == "__init__" else path.stem for path in exporting}
    assert set(PUBLIC) == {"serrano_py", *(f"serrano_py.{name}" for name in names)}


@pytest.mark.parametrize("name", PUBLIC)
def test_type_checkers_see_every_export(name):
    module = importlib.import_module(name)
    tree = ast.parse(Path(module.__file__).read_text(encoding="utf-8"))
    (written,) = [
        ast.literal_eval(node.value)
        for node in tree.body
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__"
    ]
    assert written == module.__all__
    assert set(written) - set(statically_bound(tree)) == set()


@pytest.mark.parametrize("name", PUBLIC)
def test_every_export_has_a_docstring(name):
    module = importlib.import_module(name)
    assert [export for export in module.__all__ if not getattr(module, export).__doc__] == []


def test_the_version_is_the_installed_one():
    version = importlib.import_module("serrano_py").__version__
    assert version == importlib.metadata.version("serrano_py")


def test_the_package_is_marked_as_typed():
    assert (importlib.resources.files("serrano_py") / "py.typed").is_file()


def test_importing_starts_no_thread_and_needs_no_extra():
    script = """
import sys, threading
import serrano_py, serrano_py.delegates, serrano_py.functions, serrano_py.operators
extras = {"distributed", "graphviz", "matplotlib", "onnxruntime", "opentelemetry", "scipy", "trio"}
print(threading.active_count(), sorted(extras & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "1 []"


def test_the_readme_commands_match_the_project_and_ci():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    line = r'^python3 -m venv .venv && .venv/bin/pip install -e "\.\[(\w+)\]" && .venv/bin/(.+)$'
    commands = dict(re.findall(line, readme, flags=re.MULTILINE))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert set(commands) == {"examples", "test"} <= set(project["optional-dependencies"])
    assert (ROOT / commands["examples"].removeprefix("python ")).is_file()
    ci = (ROOT / ".ci" / "run").read_text(encoding="utf-8").splitlines()
    assert 'pip install -q --no-compile -e ".[test,lint]"' in ci
    assert ci[-1] == commands["test"]


def test_the_workflow_calls_the_readmes_test_command():
    workflow = (ROOT / ".github" / "workflows" / "tests.yml").read_text(encoding="utf-8")
    on_posix, on_windows = re.findall(r"run: (.+)", workflow)
    assert on_posix in (ROOT / "README.md").read_text(encoding="utf-8").splitlines()
    assert on_windows == on_posix.replace("python3", "python").replace("/bin/", "/Scripts/")


def test_the_first_awaited_call_imports_nothing_on_the_event_loop():
    script = """
import asyncio, sys
import numpy as np
import serrano_py as sr
graph = sr.Graph()
graph.output("y", graph.input("x", ["n"]) + 1)
model, feeds = sr.Model(graph), {"x": np.zeros(1 << 20, np.float32)}
model.run(feeds)
before = set(sys.modules)
asyncio.run(model.run_async(feeds))
print(sorted(set(sys.modules) - before))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_the_references_have_every_public_name():
    pages = [ROOT / "docs" / name for name in ("reference.md", "operators.md")]
    general, of_operators = (page.read_text(encoding="utf-8") for page in pages)
    assert general == reference.page(), "run python -m tests.reference > docs/reference.md"
    listed = set(re.findall(r"`(\w+)[(`]", general + of_operators))
    assert {name for each in PUBLIC for name in importlib.import_module(each).__all__} <= listed
