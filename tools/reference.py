"""Write docs/reference.md from the docstrings of the public names: `python -m tools.reference`."""

import functools
import inspect
import textwrap
from pathlib import Path

import staticgraph as sg

PAGE = Path(__file__).resolve().parent.parent / "docs" / "reference.md"
INTRODUCTION = """# API reference

`python -m tools.reference` writes this page from the docstrings. The ops, with those of `sg.linalg` and `sg.fft`, are
in [ops.md](ops.md). The examples take such names as `main`, `exe` and `loss` for granted; the [tutorial](tutorial.md)
shows where they come from.
"""
# The names of `sg` itself, by the start of the module that defines them.
TOPICS = {
    "Programs": ("ir", "ops"),
    "Running": ("executor",),
    "Gradients and transformations": ("autodiff", "checking"),
    "Eager mode": ("eager", "tracing", "pytorch"),
    "Files": ("io",),
    "Profiling": ("profiler",),
}
PACKAGES = (
    "nn", "nn.initializer", "optimizer", "optimizer.lr", "regularizer", "autograd", "passes", "viz", "onnx",
    "distributed", "errors",
)  # fmt: skip
# The public members of the classes that have internal ones too.
MEMBERS = {
    sg.Program: "global_block blocks block list_vars all_parameters random_seed clone to_json from_json to_dot to_html "
    "to_networkx",
    sg.Block: "ops inputs outputs var has_var append_op",
    sg.Op: "type operands inputs attrs role source",
    sg.Variable: "name grad_name stop_gradient trainable persistable users",
    sg.Tensor: "stop_gradient is_leaf set_value tolist",
    sg.Executor: "run plan_info cache_info clear_cache backend threads check_nan",
    sg.Scope: "",
}
INTERNAL = {"primary", "forward", "std", "rate"}
ALSO = {sg.Value: ["std"], sg.nn.Layer: ["forward"], sg.optimizer.lr.LRScheduler: ["rate"]}


def is_op(item):
    return any(item is getattr(sg.ops, name) for name in sg.ops.__all__)


def sections():
    """Each heading, with its names and what they stand for."""
    own = {f"sg.{name}": getattr(sg, name) for name in sorted(sg.__all__, key=str.lower)}
    own = {name: item for name, item in own.items() if callable(item) and not is_op(item) and item is not sg.Error}
    topic_of = {module: topic for topic, modules in TOPICS.items() for module in modules}
    found = {topic: {} for topic in TOPICS}
    for name, item in own.items():
        found[topic_of[item.__module__.split(".")[1]]][name] = item
    for package in PACKAGES:
        module = sg
        for part in package.split("."):
            module = getattr(module, part)
        items = {f"sg.{package}.{name}": getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
        found[f"sg.{package}"] = {name: item for name, item in items.items() if not inspect.ismodule(item)}
    return found


def members(cls):
    """The public methods and properties that a class has from itself, or from a base that is not on this page."""
    if cls in MEMBERS:
        return {name: inspect.getattr_static(cls, name) for name in MEMBERS[cls].split()}
    found = {}
    for base in cls.__mro__:
        if base is not cls and base in (
            sg.nn.Layer,
            sg.nn.LayerList,
            sg.optimizer.Optimizer,
            sg.optimizer.lr.LRScheduler,
        ):
            break
        if base.__module__.startswith("staticgraph"):
            found = {name: item for name, item in vars(base).items() if name[0] != "_"} | found
    kinds = (property, staticmethod, classmethod)
    return {
        n: item
        for n, item in found.items()
        if (n not in INTERNAL or n in ALSO.get(cls, ())) and (inspect.isfunction(item) or isinstance(item, kinds))
    }


def parameters(function):
    if isinstance(function, property) or not callable(function := getattr(function, "__func__", function)):
        return ""
    listed = [p for p in inspect.signature(function).parameters.values() if p.name not in ("self", "cls", "refused")]
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in listed]))


def prose(item):
    """The docstring as Markdown, with its examples fenced."""
    paragraphs = inspect.cleandoc(item.__doc__ or "").split("\n\n")
    return "\n\n".join(f"```pycon\n{part}\n```" if part.startswith(">>>") else part for part in paragraphs)


def entry(name, item):
    is_made_by_users = item not in (sg.Block, sg.Op, sg.Variable, sg.Value, sg.Tensor)
    is_error = isinstance(item, type) and issubclass(item, Exception)
    lines = [f"### `{name}{parameters(item) if is_made_by_users and not is_error else ''}`", ""]
    if not callable(item):
        return [*lines, "A constant; [ops.md](ops.md#primitives) lists its members.", ""]
    lines += [prose(item), ""]
    if is_error:
        lines += [f"Its bases: {', '.join(f'`{base.__name__}`' for base in item.__bases__)}.", ""]
    elif isinstance(item, type):
        if issubclass(item, sg.nn.Layer) and item.forward is not sg.nn.Layer.forward:
            lines += [f"Called with `{parameters(item.forward)}`. {prose(item.forward)}".strip(), ""]
        listed = [
            f"- `{n}{parameters(m)}`: {textwrap.indent(prose(m), '  ').lstrip()}" for n, m in members(item).items()
        ]
        lines += [*listed, ""] if listed else []
    return lines


@functools.cache
def first_names():
    """By an object's id. Some have several names."""
    return {id(item): name for items in reversed(sections().values()) for name, item in reversed(items.items())}


def documented():
    """Each function, class and member on the page, by its name."""
    for items in sections().values():
        for name, item in items.items():
            if name != first_names()[id(item)]:
                continue
            if callable(item):
                yield name, item
            if isinstance(item, type) and not issubclass(item, Exception):
                yield from ((f"{name}.{member}", found) for member, found in members(item).items())


def render():
    found = sections()
    links = [f"[{heading}](#{heading.lower().replace('.', '').replace(' ', '-')})" for heading in found]
    lines = [INTRODUCTION, " · ".join(links), ""]
    for heading, items in found.items():
        lines += [f"## {heading}", ""]
        for name, item in items.items():
            first = first_names()[id(item)]
            lines += entry(name, item) if first == name else [f"### `{name}`", "", f"The same as `{first}`.", ""]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
