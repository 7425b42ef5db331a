"""What import-linter cannot see: imports by string, and what an import does to the process."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = ("jaxrl", "converters", "npu_backend")
MODULES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file
    for package in PACKAGES
    for file in (ROOT / package).rglob("*.py")
}
OURS = "|".join(PACKAGES)


def imports_by_string(source):
    """The strings that name one of our modules as an importer or `python -m` would take it, or hold such code."""
    tree, found = ast.parse(source), []
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
            name = re.fullmatch(rf"((?:{OURS})\.\w*)[\w.:]*", node.value)
            is_module = name and (name[1] in MODULES or name[1].endswith("."))
            if is_module or re.search(rf"\bimport ({OURS})\b|\bfrom ({OURS})[\w.]* import\b", node.value):
                found.append(node.value)
        elif isinstance(node, ast.List | ast.Tuple | ast.Call):
            found += re.findall(rf"(?:'-m', |import_module\(|resolve_name\()'(?:{OURS})'", ast.unparse(node))
    return found


@pytest.mark.parametrize(
    "source",
    [
        'run(config, "jaxrl.trainer.loop:run")',
        'import_module("npu_backend.engine")',
        'import_module("converters")',
        'function = f"converters.commands.{name}"',
        'function = f"jaxrl.{name}"',
        'command = ("-m", "converters", "to-engine")',
        'code = "import sys; from jaxrl.cli import main"',
    ],
)
def test_an_import_by_string_is_recognised(source):
    assert imports_by_string(source)


def test_no_module_of_ours_is_imported_by_string():
    found = {name: imports_by_string(file.read_text()) for name, file in MODULES.items()}
    assert {name: strings for name, strings in found.items() if strings} == {}


@pytest.mark.parametrize("first", ["jaxrl", "converters.command_line"])
def test_importing_the_commands_loads_no_framework_and_starts_no_thread(first):
    """A run sets up malloc and checks torch-npu after these imports, and a script may set HF_HOME."""
    code = f"import {first}, jaxrl.cli, psutil, sys; print(psutil.Process().num_threads(), *sys.modules)"
    environment = os.environ | {"OMP_NUM_THREADS": "1"}  # or NumPy starts its own
    threads, *modules = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).split()
    assert threads == "1" and not {"jax", "torch", "transformers", "ml_dtypes", "huggingface_hub.constants"} & set(
        modules
    )
