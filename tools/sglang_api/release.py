"""Looks names up in the source of a release of SGLang, which need not be installed."""

import ast
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec, resolve_name
from pathlib import Path

Function = ast.FunctionDef | ast.AsyncFunctionDef
KEYWORDS = "def", "async def", "class"
Found = tuple[str, ast.AST]  # a definition, with the name of its module


class Release:
    def __init__(self, folder: Path | None = None) -> None:
        """`folder` holds the package `sglang`. By default it is the installed one's."""
        self._folder = folder or Path(find_spec("sglang").origin).parents[1]
        self._module = cache(self._parse)

    def signature(self, path: str) -> str | None:
        """The parameters of a function or of a class's own constructor. It is empty for anything
        else, and None if the release has no such name."""
        if (found := self.find(path)) is None:
            return None
        _, node = found
        if isinstance(node, ast.ClassDef):
            node = next((n for n in node.body if getattr(n, "name", "") == "__init__"), node)
        return f"({_parameters(node.args)})" if isinstance(node, Function) else ""

    def find(self, path: str) -> Found | None:
        if (module := self._module(path)) is not None:
            return path, module
        parent, _, name = path.rpartition(".")
        owner = self.find(parent) if parent else None
        return owner and self._member(*owner, name)

    def homes_of(self, name: str) -> list[str]:
        """The modules that define a function or a class of this name, at their top level."""
        files = sorted((self._folder / "sglang").rglob("*.py"))
        words = [f"\n{keyword} {name}{end}" for keyword in KEYWORDS for end in "(:"]
        return [
            ".".join(file.relative_to(self._folder).with_suffix("").parts)
            for file in files
            if any(map(f"\n{file.read_text()}".__contains__, words))
        ]

    def _parse(self, module: str) -> ast.Module | None:
        stem = self._folder / module.replace(".", "/")
        for file in (stem.with_suffix(".py"), stem / "__init__.py"):
            if file.is_file():
                return ast.parse(file.read_text())
        return ast.Module([], []) if stem.is_dir() else None

    def _member(self, module: str, owner: ast.AST, name: str) -> Found | None:
        for node in _statements(owner):
            if name in _names_bound_by(node):
                return module, node
        if isinstance(owner, ast.Module):
            imports = (node for node in _statements(owner) if isinstance(node, ast.ImportFrom))
            return next(filter(None, (self._imported(module, n, name) for n in imports)), None)
        for node in ast.walk(owner):  # a class or a function that assigns the attribute owns it
            if getattr(node, "attr", None) == name and isinstance(node.ctx, ast.Store):
                return module, node
        if not isinstance(owner, ast.ClassDef):
            return None
        inherited = (self.find(f"{module}.{ast.unparse(base)}.{name}") for base in owner.bases)
        return next(filter(None, inherited), None)

    def _imported(self, module: str, node: ast.ImportFrom, name: str) -> Found | None:
        for alias in node.names:
            if (alias.asname or alias.name) in (name, "*"):
                is_package = (self._folder / module.replace(".", "/")).is_dir()
                package = module if is_package else module.rpartition(".")[0]
                source = resolve_name("." * node.level + (node.module or ""), package)
                within = source != module and source.partition(".")[0] == "sglang"
                if within:
                    return self.find(f"{source}.{name if alias.name == '*' else alias.name}")
                return (module, node) if alias.name != "*" else None
        return None


def _statements(owner: ast.AST) -> Iterator[ast.AST]:
    """Of a module or a class, with those under an `if` or a `try`."""
    for node in ast.iter_child_nodes(owner):
        yield node
        if isinstance(node, ast.If | ast.Try):
            yield from _statements(node)


def _names_bound_by(node: ast.AST) -> list[str]:
    if isinstance(node, Function | ast.ClassDef):
        return [node.name]
    if isinstance(node, ast.AnnAssign):
        return [ast.unparse(node.target)]
    return [*map(ast.unparse, node.targets)] if isinstance(node, ast.Assign) else []


def _parameters(args: ast.arguments) -> str:
    """Their names and kinds. An optional one ends in `=`."""
    positional = [*args.posonlyargs, *args.args]
    required = len(positional) - len(args.defaults)
    words = [arg.arg + "=" * (at >= required) for at, arg in enumerate(positional)]
    if args.vararg or args.kwonlyargs:
        words.append("*" + (args.vararg.arg if args.vararg else ""))
    keywords = zip(args.kwonlyargs, args.kw_defaults, strict=True)
    words += [arg.arg + "=" * (default is not None) for arg, default in keywords]
    return ", ".join(words + ([f"**{args.kwarg.arg}"] if args.kwarg else []))
