"""Imports the function that `file.py:name` or `package.module:name` stands for."""

import importlib.util
import os
import sys
import zlib
from functools import cache
from pathlib import Path
from types import ModuleType

from jaxrl.config.user_code import FROM_PYTHON, Function, instance_problem
from jaxrl.config.user_code.locations import describe
from jaxrl.errors import InputError

ARGUMENTS = {"rewards": "rewards", "rollout.tools": "tools", "rollout.environment": "environment"}  # by config key


def import_function(key: str, reference: str) -> tuple[Function, str, ModuleType]:
    """The function that `file.py:name` or `package.module:name` stands for, its name, and that module."""
    source, _, name = reference.rpartition(":")
    if source == FROM_PYTHON:
        how = next((f" as the argument `{x}`" for prefix, x in ARGUMENTS.items() if key.startswith(prefix)), "")
        raise InputError(
            f"{key} was the Python object {name}, which a run folder cannot hold. Give it again from Python{how}, or "
            f"put it in a file and add '{key}=FILE.py:NAME' to the command."
        )
    is_file = source.endswith(".py")
    if is_file and not os.path.isfile(source):  # noqa: PTH113  (Path.is_file can raise)
        raise InputError(f"{key}: {source} does not exist.")
    # As for a script or `python -m`, the code's neighbours can be imported.
    folder = str(Path(source).parent if is_file else Path.cwd())
    if folder not in sys.path:
        sys.path.append(folder)
    try:
        module = (
            _import_file(Path(source).absolute(), Path(source).read_bytes())
            if is_file
            else importlib.import_module(source)
        )
    except Exception as error:
        raise InputError(f"{key}: importing {source} raised {describe(error)}") from error
    if (function := getattr(module, name, None)) is None:
        kind = "class" if key.startswith("rollout.environment") else "function"
        raise InputError(f"{key}: {source} has no {kind} {name}.")
    if not callable(function):
        problem = instance_problem(function) or f"is of type {type(function).__name__}. Name one function or class"
        raise InputError(f"{key}: {name} in {source} {problem}.")
    return function, name, module


def forget_imported_files() -> None:
    """Starts a job, which must not inherit the state that a file built up in an earlier one."""
    _import_file.cache_clear()


@cache
def _import_file(path: Path, content: bytes) -> ModuleType:
    """Executes a file once for all the entries that name it, and again if its `content` has changed."""
    # Under a made-up name, since users call their files math.py and utils.py.
    name = f"_jaxrl_user_{zlib.crc32(bytes(path)):x}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # Not by the loader, whose cached bytecode misses an edit within a second that keeps the file's size.
    exec(compile(content, path, "exec", dont_inherit=True), vars(module))
    return module
