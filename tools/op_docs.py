"""Write docs/ops.md from the registry, the public functions and the op table: `python -m tools.op_docs`."""

import inspect
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

import staticgraph as sg  # noqa: E402
from staticgraph.ir.dtypes import DTYPES, short_name  # noqa: E402
from staticgraph.ops.indexing import getitem  # noqa: E402
from staticgraph.ops.registry import REGISTRY  # noqa: E402
from tests.support.op_table import CASES, leaves  # noqa: E402

PAGE = ROOT / "docs" / "ops.md"
FUNCTIONS = {name: getattr(sg.ops, name) for name in sg.ops.__all__} | {"getitem": getitem}
NAMESPACES = {"linalg": "Linear algebra", "fft": "Fourier transforms"}
for _space in NAMESPACES:
    _members = {f"{_space}.{name}": getattr(getattr(sg, _space), name) for name in getattr(sg, _space).__all__}
    FUNCTIONS |= {name: member for name, member in _members.items() if inspect.isfunction(member)}
FAMILIES = {
    "Elementwise": ("elementwise", "comparisons", "rounding", "maths", "special", "operands", "state"),
    "Complex numbers": ("complex_numbers",),
    "Creation": ("creation", "random", "distributions", "gamma"),
    "Shape": ("views", "shapes", "arrays"),
    "Indexing": ("indexing", "sorting", "searching"),
    "Reductions": ("reductions", "statistics", "cumulative"),
    "Products": ("products", "contraction"),
    "Activations": ("activations",),
    "Layers": ("normalization", "attention", "dropout", "convolution", "pooling", "resizing", "sampling"),
    "Losses": ("losses", "ctc"),
    "Control flow": ("control", "printing"),
}
INTRODUCTION = """# Ops

`python -m tools.op_docs` writes this page.

Tensor ops take NumPy's names and arguments. Neural-network ops follow `torch.nn.functional`, with `axis` for `dim`.
Each works in programs and on eager Tensors, runs natively, and [differentiates to any order](gradients.md).

A **primitive** is implemented by the back ends. A **composite** is one op in a program, and `passes.decompose` replaces
it by primitives. A **function** records other ops.

**Dtypes** lists what an op's data operands may be, and after `→` the result's dtype where it differs. Operands of mixed
dtypes are promoted: an int with a float gives that float, float32 with float64 gives float64, and a complex operand
makes the result complex. Python numbers, dims and NumPy float or complex arrays take the precision of the Variable
beside them. Indices and labels are int32 or int64.
"""


def result_dtype(case, dtype):
    with sg.program_guard(sg.Program()):
        try:
            arguments = case.declare(arrays=case.cast(dtype))[0]
            if FUNCTIONS[case.op].__module__.endswith(("fft", "complex_numbers")):  # such a row takes and gives parts
                return FUNCTIONS[case.op](arguments[0]).dtype
            return leaves(case.function(*arguments))[0].dtype
        except sg.Error:
            return None


def dtypes(name):
    """Found by recording the op's first row of the table in each dtype."""
    case = next(case for case in CASES if case.op == name)
    if name in ("cast", "constant", "cond", "scan", "while_loop"):
        return "all"
    if name in ("arange", "linspace", "randint", "one_hot", "sequence_mask", "fft.fftfreq", "fft.rfftfreq"):
        return "→ `dtype`"
    groups = {}
    for dtype in reversed(DTYPES):
        if (result := result_dtype(case, dtype)) is not None:
            groups.setdefault(None if result == dtype else result, []).append(dtype)
    kept, changed = groups.get(None, []), [result for result in groups if result is not None]
    if len(changed) == 1 and changed == kept:  # one dtype comes out, whatever goes in
        return f"all → {short_name(changed[0])}"
    return "; ".join(
        ("all" if len(group) == len(DTYPES) else " ".join(map(short_name, group)))
        + ("" if result is None else f" → {short_name(result)}")
        for result, group in groups.items()
    )


def row(name):
    function, definition = FUNCTIONS[name], REGISTRY.get(name.rpartition(".")[2].lower())
    signature = inspect.signature(function)
    parameters = [parameter.replace(annotation=inspect.Parameter.empty) for parameter in signature.parameters.values()]
    call = "x[index]" if name == "getitem" else f"{name}{inspect.Signature(parameters)}"
    kind = "function" if definition is None else "primitive" if definition.body is None else "composite"
    paragraphs = [part for part in inspect.getdoc(function).split("\n\n") if not part.startswith(">>>")]
    return f"| `{call}` | {kind} | {dtypes(name)} | {' '.join(' '.join(paragraphs).split())} |"


def render():
    names, lines = sorted(FUNCTIONS), [INTRODUCTION]
    families = {module: family for family, modules in FAMILIES.items() for module in modules}

    def family_of(name):
        return NAMESPACES.get(name.partition(".")[0]) or families[FUNCTIONS[name].__module__.rpartition(".")[2]]

    for family in [*FAMILIES, *NAMESPACES.values()]:
        lines += [f"## {family}", "", "| Op | Kind | Dtypes | Result |", "|---|---|---|---|"]
        lines += [row(name) for name in names if family_of(name) == family]
        lines.append("")
    lines += ["## Primitives", "", "`passes.PRIMITIVES` holds the op types that a full decomposition leaves.", ""]
    lines += ["| Kind | Op types |", "|---|---|"]
    for kind in sorted({REGISTRY[name].kind for name in sg.passes.PRIMITIVES}, key=lambda kind: kind.name):
        members = sorted(name for name in sg.passes.PRIMITIVES if REGISTRY[name].kind == kind)
        lines.append(f"| {kind.name.lower()} | {' '.join(f'`{name}`' for name in members)} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
