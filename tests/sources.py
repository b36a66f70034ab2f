"""The product's source by module, and what a source imports."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCES = {
    ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    ): path.read_text()
    for package in (ROOT / "ultrajax", ROOT / "kernels" / "ultrajax_kernels")
    for path in package.rglob("*.py")
}


def imported(source):
    """Also inside functions, and for type checking."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                module = f"{node.module}.{alias.name}"
                yield module if module in SOURCES else node.module
