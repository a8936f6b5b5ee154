"""Finds what our source touches in SGLang."""

import ast
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path

from tools.sglang_api.release import Function, Release

ROOT = Path(__file__).parents[2]
PACKAGES = ROOT / "sglang_hspark", ROOT / "patches/hspark_patches"
TUPLE_METHODS = {"_asdict", "_fields", "_make", "_replace"}
ENVS = "sglang.srt.environ.envs"


@dataclass
class Uses:
    imports: set[str] = field(default_factory=set)  # dotted paths, as are the next two
    hooks: set[str] = field(default_factory=set)
    inherited: set[str] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)  # bare names: the source gives no owner


def uses_of_packages(release: Release) -> Uses:
    files = [(package, file) for package in PACKAGES for file in package.rglob("*.py")]
    uses = uses_in((file.read_text() for _, file in files), release)
    for package, file in files:
        if "Hook(" in file.read_text() or "HOOKS" in file.read_text():
            name = ".".join(file.relative_to(package.parent).with_suffix("").parts)
            hooks = getattr(import_module(name), "HOOKS", ())
            uses.hooks |= {f"sglang.{hook.target}" for hook in hooks}
    return uses


def uses_in(sources: Iterable[str], release: Release) -> Uses:
    """All but the hooks, whose targets are put together when their modules run."""
    uses = Uses()
    for tree in map(ast.parse, sources):
        imported = _imported(tree)
        uses.imports |= {*imported.values()}
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                bases = [
                    imported[name] for name in map(ast.unparse, node.bases) if name in imported
                ]
                paths = {f"{base}.{name}" for base in bases for name in _taken_over(node)}
                uses.inherited |= set(filter(release.find, paths))
            elif isinstance(node, ast.Attribute):
                _add_attribute(uses, node, imported.get(ast.unparse(node.value)), release)
            elif isinstance(node, ast.Call):
                uses.attributes |= _named_in_strings(node)
    uses.attributes = {name for name in uses.attributes if "hspark_" not in name}
    return uses


def _imported(tree: ast.Module) -> dict[str, str]:
    """The dotted path of each name that comes from SGLang."""
    paths = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            paths |= {alias.asname or alias.name: prefix + alias.name for alias in node.names}
    return {name: path for name, path in paths.items() if path.partition(".")[0] == "sglang"}


def _is_private(name: str) -> bool:
    return name.startswith("_") and not name.startswith("__") and name not in TUPLE_METHODS


def _is_touched(node: ast.Attribute) -> bool:
    """To read a public attribute is not to touch it: if that has gone, the read fails aloud."""
    return _is_private(node.attr) or not isinstance(node.ctx, ast.Load)


def _is_on_self(node: ast.AST) -> bool:
    return isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("self", "super()")


def _taken_over(subclass: ast.ClassDef) -> set[str]:
    """The names that it may override, assign, or read though they are private."""
    names = {node.name for node in subclass.body if isinstance(node, Function)}
    assignments = (node for node in subclass.body if isinstance(node, ast.Assign))
    names |= {ast.unparse(target) for node in assignments for target in node.targets}
    return names | {n.attr for n in ast.walk(subclass) if _is_on_self(n) and _is_touched(n)}


def _add_attribute(uses: Uses, node: ast.Attribute, owner: str | None, release: Release) -> None:
    """`owner` is the path of what it is an attribute of, if that was imported from SGLang."""
    found = owner and release.find(owner)
    if owner == ENVS:
        uses.imports.add(f"sglang.srt.environ.Envs.{node.attr}")
    elif found and isinstance(found[1], ast.Module):
        uses.imports.add(f"{owner}.{node.attr}")
    elif _is_touched(node) and not _is_on_self(node):
        uses.attributes.add(node.attr)


def _named_in_strings(call: ast.Call) -> set[str]:
    function = ast.unparse(call.func)
    names = {arg.value for arg in call.args[:2] if isinstance(arg, ast.Constant)}
    if function in ("getattr", "hasattr"):
        return set(filter(_is_private, names))
    return names if function in ("setattr", "register_resolution_hook") else set()
