"""Lists a release's names: `python -m tests.stored.list_api CHECKOUT > tests/stored/api-VERSION.txt`.

Under each module stand its names, each with its arguments. One marked `*` is checked by name alone.
"""

import ast
import sys
from pathlib import Path

PACKAGES = ("trackway", "pipelines", "train")


def arguments(function):
    names = [argument.arg for argument in function.args.args]
    return [*names, *(f"*{argument.arg}" for argument in function.args.kwonlyargs)]


def assigned(node):
    targets = node.targets if isinstance(node, ast.Assign) else [node.target]
    return [part.id for target in targets for part in ast.walk(target) if hasattr(part, "id")]


def names(body, owner=""):
    for node in body:
        if isinstance(node, ast.FunctionDef):
            is_property = any("property" in ast.unparse(item) for item in node.decorator_list)
            taken = [] if is_property else arguments(node)
            yield owner + node.name, [name for name in taken if name not in ("self", "cls")]
        elif isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
            fields = [
                item.target.id
                for item in node.body
                if isinstance(item, ast.AnnAssign) and "ClassVar" not in ast.unparse(item)
            ]
            is_record = node.decorator_list or any(
                ast.unparse(base) in ("NamedTuple", "nn.Module") for base in node.bases
            )
            yield owner + node.name, [f"*{field}" for field in fields if is_record]
            yield from names(node.body, f"{owner}{node.name}.")
        elif isinstance(node, ast.Assign) or (isinstance(node, ast.AnnAssign) and not owner):
            yield from ((owner + name, []) for name in assigned(node))
        elif isinstance(node, ast.ImportFrom) and node.module.split(".")[0] in PACKAGES:
            yield from ((alias.asname or alias.name, []) for alias in node.names)


def main(root):
    for path in sorted(path for name in PACKAGES for path in (root / name).rglob("*.py")):
        module = ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
        print(module)
        for name, taken in names(ast.parse(path.read_text()).body):
            last = name.rpartition(".")[2]
            if not last.startswith("_") or last in ("__init__", "__call__"):
                print("", name, *(word for word in taken if not word.startswith("*_")))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
