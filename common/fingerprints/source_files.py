"""Hashing a user's Python file, and the user's other modules that it imports.

The hash is of a file's syntax tree, so comments, docstrings, layout and line endings do not enter
it. Installed libraries are not followed, so that upgrading one does not end every stored run.
"""

import ast
import importlib.util
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ..files import user_path
from .parts import FingerprintPart, digest_of

IMPORT_FUNCTIONS = ("import_module", "__import__")


def file_parts(role: str, location: str, attribute: str = "") -> list[FingerprintPart]:
    """Return a hash of a user's Python file, and of each of the user's modules that it imports.

    The file must have been imported already, since it may add folders to `sys.path`.

    Args:
        role: The setting that names the file: "task", "model" or "strategy".
        location: The path of a .py file, or a dotted module name.
        attribute: The function or class that is taken from the file.
    """
    is_path = location.endswith(".py")
    path = user_path(location).resolve() if is_path else _find_module(location, Path.cwd())
    if not (path and path.is_file()):
        return []
    tree, digest = _parse(path)
    parts = [FingerprintPart(f"{role} file", "code", location, digest_of(digest, attribute))]
    search_folder = path.parent if is_path else Path.cwd()

    seen = {path}
    pending = [(path, tree)]
    while pending:
        importer, tree = pending.pop()
        for name, imported in _imported_files(importer, tree, search_folder):
            if imported not in seen and not is_installed(imported):
                seen.add(imported)
                imported_tree, digest = _parse(imported)
                key = f"{role} import {name}"
                parts.append(FingerprintPart(key, "code", str(imported), digest))
                pending.append((imported, imported_tree))
    return parts


def is_installed(path: Path) -> bool:
    """Return whether a file is part of the standard library or of an installed package."""
    in_package = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return in_package or path.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve())


def _parse(path: Path) -> tuple[ast.AST, str]:
    """Return a file's syntax tree and its hash. A file with a syntax error is hashed as it is."""
    content = b""
    with suppress(OSError, SyntaxError, ValueError, RecursionError):
        content = path.read_bytes()
        tree = ast.parse(content)
        return tree, digest_of(_describe(tree))
    return ast.Module([], []), digest_of(content)


def _describe(node: object) -> str:
    """Return a syntax tree as text. Unlike `ast.dump`, it is the same in each Python version."""
    if isinstance(node, list):
        return f"[{','.join(_describe(child) for child in node if not _is_docstring(child))}]"
    if not isinstance(node, ast.AST):
        return ascii(node)
    # Newer versions add fields, which are empty in code that older versions can run.
    fields = (
        f"{name}={_describe(value)}"
        for name, value in ast.iter_fields(node)
        if value is not None and value != []
    )
    return f"{type(node).__name__}({','.join(fields)})"


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _imported_files(
    importer: Path, tree: ast.AST, search_folder: Path
) -> Iterator[tuple[str, Path]]:
    """Yield the name and the path of each module that a Python file may import.

    Parent packages are included, so `import a.b` yields both a and a.b.
    """
    for level, name in _imported_names(tree):
        names = name.split(".") if name else []
        if level == 0 and names[:1] == ["fedloom"]:
            continue
        for length in range(0 if level else 1, len(names) + 1):
            if level == 0:
                module = ".".join(names[:length])
                path = _find_module(module, search_folder)
            else:
                package = importer.parents[min(level, len(importer.parents)) - 1]
                module = ".".join([package.name, *names[:length]])
                path = _module_file(package.joinpath(*names[:length]))
            if path:
                yield module, path


def _imported_names(tree: ast.AST) -> Iterator[tuple[int, str]]:
    """Yield the names in a Python file's imports, each of which may be a module.

    Each result is a pair of the import's number of leading dots and the name. For example, `from
    ..a import b` gives (2, "a.b"), and `import c` gives (0, "c").
    """
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=aliases):
                yield from ((0, alias.name) for alias in aliases)
            case ast.ImportFrom(module=module, names=aliases, level=level):
                prefix = f"{module}." if module else ""
                yield from ((level, prefix + alias.name) for alias in aliases)
            case ast.Call(
                func=ast.Name(id=function) | ast.Attribute(attr=function),
                args=[ast.Constant(value=str(name)), *_],
            ) if function in IMPORT_FUNCTIONS:
                yield 0, name


def _find_module(name: str, search_folder: Path) -> Path | None:
    """Return the source file of a module with this absolute name, without importing anything."""
    top, *rest = name.split(".")
    bases = []
    with suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(top):
            bases = [Path(folder) for folder in spec.submodule_search_locations or ()]
            if not bases and spec.origin:
                bases = [Path(spec.origin).with_suffix("")]
    bases = bases or [search_folder / top]
    files = (_module_file(base.joinpath(*rest)) for base in bases)
    return next((file for file in files if file), None)


def _module_file(base: Path) -> Path | None:
    """Return the file of the package or the module at `base`, which has no suffix."""
    for path in base / "__init__.py", base.parent / f"{base.name}.py":
        with suppress(OSError):
            if path.is_file():
                return path.resolve()
    return None
