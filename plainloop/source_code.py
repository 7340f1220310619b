"""Hash the Python files that some modules lead to, so that edited code never gets an old result.

Imports are read from the source, so one inside a function counts before it has run. Installed libraries do not count.
"""

import ast
import importlib.util
import inspect
import sys
import sysconfig
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

import psutil
import xxhash

PACKAGE = Path(__file__).resolve().parent
Code = dict[str, dict[str, str]]  # For each module, its "file" and the "digest" of it.
_COMPUTED_IMPORT = {"import_module", "import_named", "__import__", "spec_from_file_location", "run_path", "exec"}
_MOST_NAMED = 3  # If more files of one folder have changed, the folder is named instead.


def describe_code(modules: Iterable[str], named: Iterable[str] = ()) -> Code:
    """These modules and all that they import. `named` are a config's my_module.my_name: those count if installed."""
    pending = [name.rpartition(".")[0] for name in named if "." in name]
    packages = {PACKAGE.name, *(name.partition(".")[0] for name in pending)} - sys.stdlib_module_names
    pending += modules
    code, seen = {}, {""}
    for name in pending:
        if name in seen:
            continue
        seen.add(name)
        pending.append(parent := name.rpartition(".")[0])
        if name not in sys.modules and parent in sys.modules and "__path__" not in vars(sys.modules[parent]):
            continue  # It is a name in a module.
        file = find_source(name)
        if file is None:
            pending += _within_reach_of(sys.modules[name]) if is_in_memory_only(name) else []
        elif name.partition(".")[0] in packages or not _is_installed(file):
            source = _read_source(file.read_bytes())
            code[name] = {"file": _shown(file), "digest": source.digest}
            pending += _imported_by(name, file, source)
    return code


def changed_code(earlier: Code, now: Code) -> list[str]:
    """The files that differ from an earlier description. One that is no longer imported is looked up on disk."""
    changed = set()
    for name, then in earlier.items():
        current = now.get(name) or _as_on_disk(then)
        is_another_script = name == "__main__" and current in earlier.values()  # As train.py, after one that called it.
        if current["digest"] != then["digest"] and not is_another_script:
            changed.add(current["file"])
    folders = {file: file.partition("/")[0] for file in changed}
    counts = Counter(folder for folder in folders.values() if folder)
    return sorted({f"{folder}/" if counts[folder] > _MOST_NAMED else file for file, folder in folders.items()})


def may_be_stale(code: Code) -> bool:
    """Whether a file was written after this process began, so that it may be running an older version of it."""
    started = psutil.Process().create_time()
    return any((PACKAGE.parent / entry["file"]).stat().st_ctime > started for entry in code.values())


def is_in_memory_only(name: str) -> bool:
    """True for a notebook, whose code is in no file."""
    module = sys.modules.get(name)
    if module is None or name in sys.builtin_module_names:
        return False
    return not (getattr(module, "__file__", None) or hasattr(module, "__path__"))


def is_defined_in(function: Any, *folders: Path) -> bool:
    """Whether the source of a function, or of any other callable, lies in one of these folders."""
    function = inspect.unwrap(function)
    function = function.func if isinstance(function, partial) else function
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return code is not None and _lies_in(code.co_filename, folders)


@cache
def _lies_in(file: str, folders: tuple[Path, ...]) -> bool:
    return any(Path(file).resolve().is_relative_to(folder.resolve()) for folder in folders)


def find_source(name: str) -> Path | None:
    """A module's .py file, found without importing anything."""
    if name in sys.modules:
        files = [Path(getattr(sys.modules[name], "__file__", None) or "")]
    else:
        top, *rest = name.split(".")
        try:
            spec = importlib.util.find_spec(top)
        except (ImportError, ValueError):
            return None
        if spec is None:
            return None
        paths = [Path(folder, *rest) for folder in spec.submodule_search_locations or []]
        files = [path / "__init__.py" for path in paths] + [path.with_suffix(".py") for path in paths]
        files = files if rest else [Path(spec.origin or "")]
    return next((file.resolve() for file in files if file.suffix == ".py" and file.is_file()), None)


@dataclass(frozen=True)
class _Source:
    digest: str
    imports: tuple[str, ...] = ()  # Relative ones start with dots. Some name a function, and no module.
    computes_imports: bool = False


@cache
def _read_source(source: bytes) -> _Source:
    """Comments, docstrings and formatting do not count in the digest."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # It is being edited.
        return _Source(xxhash.xxh3_64_hexdigest(source))
    imports, names = [], set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            start = "." * node.level + (f"{node.module}." if node.module else "")
            imports += [start + alias.name for alias in node.names]
        elif isinstance(node, ast.Call):
            names.add(getattr(node.func, "id", None) or getattr(node.func, "attr", None))
    blocks: list[ast.AST] = [tree]
    for block in blocks:
        if isinstance(block, ast.Module | ast.ClassDef | ast.FunctionDef):
            block.body = [s for s in block.body if not (isinstance(s, ast.Expr) and isinstance(s.value, ast.Constant))]
            blocks += block.body
    text = ast.unparse(tree).encode(errors="backslashreplace")
    return _Source(xxhash.xxh3_64_hexdigest(text), tuple(imports), bool(names & _COMPUTED_IMPORT))


def _imported_by(name: str, file: Path, source: _Source) -> list[str]:
    package = name if file.name == "__init__.py" else name.rpartition(".")[0]
    found = []
    for imported in source.imports:
        with suppress(ImportError):  # A relative import outside a package.
            found.append(importlib.util.resolve_name(imported, package))
    if source.computes_imports and not file.is_relative_to(PACKAGE):  # It may import any file beside it.
        found += [".".join(filter(None, [package, beside.stem])) for beside in file.parent.glob("*.py")]
    return found


def _within_reach_of(notebook: ModuleType) -> list[str]:
    """Its imports cannot be read, so these stand for them: what it has bound, and the working directory's files."""
    bound = filter(None, map(inspect.getmodule, list(vars(notebook).values())))
    return [module.__name__ for module in bound] + [file.stem for file in Path.cwd().glob("*.py")]


def _is_installed(file: Path) -> bool:
    return bool({"site-packages", "dist-packages"} & set(file.parts)) or _lies_in(str(file), _STANDARD_LIBRARY)


_STANDARD_LIBRARY = (Path(sysconfig.get_path("stdlib")),)


def _shown(file: Path) -> str:
    """Relative to the repository where it can be, so that a copy can be moved."""
    return str(file.relative_to(PACKAGE.parent) if file.is_relative_to(PACKAGE.parent) else file)


def _as_on_disk(entry: dict[str, str]) -> dict[str, str]:
    try:
        return entry | {"digest": _read_source((PACKAGE.parent / entry["file"]).read_bytes()).digest}
    except OSError:
        return entry
