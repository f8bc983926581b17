"""The public names and their signatures, as text. It runs on any release: tests/data keeps what the first one gave."""

import importlib
import inspect
import json

import staticgraph as sg


def _parameters(function):
    """Each as its kind, its name, and its default if it has one."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # a builtin
        return None
    texts = []
    for p in parameters:
        is_plain = isinstance(p.default, None | int | float | str | tuple)
        default = "" if p.default is p.empty else f"={p.default!r}" if is_plain else "=..."
        prefix = {p.VAR_POSITIONAL: "*", p.VAR_KEYWORD: "**", p.KEYWORD_ONLY: ":"}.get(p.kind, "")
        texts.append(prefix + p.name + default)
    return texts


def surface(module=sg, prefix="", found=None):
    found = {} if found is None else found
    for name in getattr(module, "__all__", ()):
        item = getattr(module, name)
        if inspect.ismodule(item):
            surface(item, f"{prefix}{name}.", found)
            continue
        found[prefix + name] = _parameters(item) if callable(item) else None
        for member in dir(item) if isinstance(item, type) and not issubclass(item, BaseException) else ():
            is_inherited = any(getattr(base, member, None) is getattr(item, member, ...) for base in item.__bases__)
            if not member.startswith("_") and not (is_inherited and issubclass(item, sg.nn.Layer)):
                method = getattr(item, member)
                found[f"{prefix}{name}.{member}"] = _parameters(method) if inspect.isfunction(method) else None
    return found


def current(path):
    item = sg
    for part in path.split("."):
        item = getattr(item, part) if hasattr(item, part) else importlib.import_module(f"{item.__name__}.{part}")
    return _parameters(item) if callable(item) else None


if __name__ == "__main__":
    found = surface()
    for package in ("autodiff", "eager", "executor", "io", "ops", "profiler", "tracing"):
        listed = surface(importlib.import_module(f"staticgraph.{package}"))
        found |= {
            f"{package}.{name}": None if name in found else item for name, item in listed.items() if "." not in name
        }
    print("{\n" + ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in sorted(found.items())) + "\n}")
