"""Print the `torch` names that current libraries use and a current torch has, but that the backports lack.

It reads the libraries' source, so it sees no keyword argument, no method of an object, and no change of behaviour.
"""

import ast
import json
import pkgutil
import sys
import warnings


def used_in(source):
    """The dotted names under `torch` that a file imports or reads."""
    nodes, aliases, names = list(ast.walk(ast.parse(source))), {"torch": "torch"}, set()
    for node in nodes:
        if isinstance(node, ast.Import):
            names.update(each.name for each in node.names)
            aliases.update((each.asname, each.name) for each in node.names if each.asname)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            imported = {each.asname or each.name: f"{node.module}.{each.name}" for each in node.names}
            names.update(imported.values())
            aliases.update(imported)
    for node in nodes:
        path = ""
        while isinstance(node, ast.Attribute):
            node, path = node.value, f".{node.attr}{path}"
        if path and isinstance(node, ast.Name) and node.id in aliases:
            names.add(aliases[node.id] + path)
    return {name for name in names if name.startswith("torch.")}


def existing(names):
    def exists(name):
        try:
            pkgutil.resolve_name(name)
        except Exception:  # Importing one of torch's modules may fail in any way.
            return False
        return True

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return set(filter(exists, names))


def main():
    import current_torch

    import autoshim
    from autoshim.backports import libraries

    users = {}
    for library in sorted(libraries.TESTED.keys() - {"numpy"}):
        for path in (current_torch.LIBRARIES / library.replace("-", "_")).rglob("*.py"):
            for name in used_in(path.read_bytes()):
                users.setdefault(name, set()).add(library)
    current = set(json.loads(current_torch.run(__file__, "--existing", input=json.dumps(list(users)))))
    lacking = current - existing(current)
    autoshim.enable(backports=True, report=False)
    missing = lacking - existing(lacking)
    for name in sorted(missing):
        print(f"{name}: {', '.join(sorted(users[name]))}")
    print(f"Of {len(current)} names, torch 2.4.1 lacks {len(lacking)}, and {len(missing)} with the backports.")


if __name__ == "__main__":
    print(json.dumps(list(existing(json.load(sys.stdin))))) if sys.argv[1:] == ["--existing"] else main()
