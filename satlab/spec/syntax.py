"""What a Python file does, apart from its comments, docstrings and layout."""

import ast
import hashlib
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

IMPORT_FUNCTIONS = ("import_module", "__import__")


def syntax_digest(text: str, is_ignored: Callable[[ast.AST], bool] = lambda _: False) -> str:
    """A hash of the syntax tree. Unlike `ast.dump`, it is the same in every version of Python."""
    if (tree := _parse(text)) is None:
        return hashlib.sha256(text.encode()).hexdigest()
    waiting: deque[ast.AST] = deque([tree])

    def describe(value: Any) -> Any:
        if isinstance(value, ast.AST):
            waiting.append(value)
            return type(value).__name__
        if isinstance(value, list):
            return [describe(item) for item in value if not _does_nothing(item)]
        return hex(value) if type(value) is int else ascii(value)

    hashed = hashlib.sha256()
    while waiting:
        node = waiting.popleft()
        fields = {} if is_ignored(node) else dict(ast.iter_fields(node))
        fields.pop("kind", None)  # the u of u"text"
        if isinstance(node, ast.JoinedStr):  # Some versions put empty strings between the fields.
            fields["values"] = [part for part in node.values if getattr(part, "value", None) != ""]
        # Each version adds fields, which are empty in code that does not use them.
        given = {name: describe(value) for name, value in fields.items() if value is not None}
        hashed.update(ascii([item for item in sorted(given.items()) if item[1] != []]).encode())
    return hashed.hexdigest()


def _does_nothing(node: Any) -> bool:
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_docstring or isinstance(node, ast.Pass)


def imported_names(text: str, package: str) -> Iterator[str]:
    """Every name that may be a module that the text imports, even inside a function."""
    for node in ast.walk(_parse(text) or ast.Pass()):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = _absolute("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and _is_import(node):
            names = [given.value for given in node.args[:1] if isinstance(given, ast.Constant)]
            yield from (_absolute(str(name), package) for name in names)


def has_computed_import(text: str) -> bool:
    calls = (node for node in ast.walk(_parse(text) or ast.Pass()) if isinstance(node, ast.Call))
    names = (call.args[:1] for call in calls if _is_import(call))
    return any(not name or not isinstance(name[0], ast.Constant) for name in names)


def _is_import(call: ast.Call) -> bool:
    return getattr(call.func, "attr", getattr(call.func, "id", None)) in IMPORT_FUNCTIONS


def _absolute(name: str, package: str) -> str:
    if not (level := len(name) - len(name.lstrip("."))):
        return name
    return f"{package.rsplit('.', level - 1)[0]}.{name[level:]}".rstrip(".")


@lru_cache(maxsize=64)
def _parse(text: str) -> ast.Module | None:
    """None if it is no Python. Importing it then says what is wrong."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text)
    except (SyntaxError, ValueError, RecursionError):
        return None
