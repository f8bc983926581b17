"""The public ways to look at a program."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from staticgraph.errors import InvalidValueError
from staticgraph.ir.collector import without_collection
from staticgraph.ir.printing import format_block, format_text
from staticgraph.ir.program import MAX_NODES, Program
from staticgraph.ir.value import Refs, Value
from staticgraph.passes.rewriter.rebuild import check_program
from staticgraph.viz.drawing import draw, draw_around, draw_layer
from staticgraph.viz.files import has_graphviz, render, write_picture
from staticgraph.viz.labels import places
from staticgraph.viz.nodes import Node, OpNodes, frame_gradients, kernel_nodes
from staticgraph.viz.page import Page, page
from staticgraph.viz.parts import inside, neighbourhood
from staticgraph.viz.stages import Feed, check_stage, declared_for, kernels_of, ops_at

_DEFAULT_HOPS = 3


@without_collection
def to_dot(
    program: Program,
    path: str | os.PathLike[str] | None = None,
    *,
    stage: str = "built",
    depth: int | None = None,
    around: Value | str | None = None,
    max_nodes: int | None = MAX_NODES,
    feed: Feed | None = None,
    fetch_list: Refs | None = None,
    scope: str | None = None,
) -> str:
    """The program as DOT text, also written to `path`: a .dot file, or through Graphviz a .svg, .png or .pdf.

    Above `max_nodes` nodes, scopes and runs of ops are folded into single boxes; None draws everything. `depth` is
    how many levels of scopes are open. `around` draws only what is near one variable, up to `depth` edges away.
    `scope` draws only one layer or name scope, as in "blocks.0.self_attn".

    `stage` is "built" (all that was recorded), "forward", "backward" (without the optimizer), "decomposed" or
    "kernels". `fetch_list` keeps only what that run computes, and `feed` gives the kernels their shapes.

    >>> main.to_dot("attention.svg", around="scores", depth=2)
    """
    if around is not None and (scope is not None or stage == "kernels"):
        reason = "kernels have no variables" if scope is None else "a scope has its own surroundings"
        raise InvalidValueError(f"to_dot: {reason}; use `around` by itself, with another stage than the kernels")
    nodes, centre = _nodes_at(program, stage, feed, fetch_list, "to_dot", around)
    if stage == "decomposed":
        frame_gradients(nodes)
    return picture(nodes, path, depth, max_nodes, scope, centre)


def _nodes_at(
    program: Program, stage: str, feed: Feed | None, fetch_list: Refs | None, caller: str,
    around: Value | str | None = None,
) -> tuple[list[Node], Node | None]:  # fmt: skip
    """The nodes of a stage, and the one that gives `around`."""
    check_stage(stage, caller)
    check_program(program, caller)
    if stage == "kernels":
        return kernel_nodes(kernels_of(program, feed, fetch_list)), None
    program, ops = ops_at(program, stage, fetch_list)
    variable = None if around is None else program.find(around)
    graph = OpNodes(ops, declared_for(program, ops), variable)
    if variable is not None and variable not in graph.outputs:
        raise InvalidValueError(f"{caller}: {variable.name!r} is no part of the {stage!r} stage of this run")
    return graph.nodes, None if variable is None else graph.outputs[variable].node


def picture(
    nodes: Sequence[Node], path: str | os.PathLike[str] | None, depth: int | None, max_nodes: int | None,
    scope: str | None, centre: Node | None = None,
) -> str:  # fmt: skip
    for name, value, least in (("depth", depth, 0), ("max_nodes", max_nodes, 1)):
        if value is not None and (isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least):
            raise InvalidValueError(f"to_dot: expected None or an int of at least {least} for {name}, got {value!r}")
    if scope is not None:
        source = draw_layer(inside(nodes, scope), max_nodes, depth)
    elif centre is None:
        source = draw(nodes, max_nodes, depth)
    else:
        shown = neighbourhood(nodes, centre, _DEFAULT_HOPS if depth is None else depth, max_nodes)
        source = draw_around(nodes, shown, centre)
    if path is not None:
        write_picture(source, path)
    return source


def to_svg(program: Program, **options: Any) -> str | None:
    """The picture of `to_dot` as SVG text, or None if Graphviz is not installed."""
    return render(to_dot(program, **options), "svg").decode() if has_graphviz() else None


@without_collection
def to_html(
    program: Program,
    path: str | os.PathLike[str] | None = None,
    *,
    stage: str = "built",
    feed: Feed | None = None,
    fetch_list: Refs | None = None,
) -> str:
    """One offline page to explore the program in, also written to `path`. Jupyter shows the result in the cell.

    Its boxes open layer by layer down to single ops. It searches by name or source line, and leads from a value to
    its producer, its users and its gradient. The other arguments are those of `to_dot`. It needs Graphviz's `dot`.

    >>> main.to_html("train.html")
    """
    return page(_nodes_at(program, stage, feed, fetch_list, "to_html")[0], path)


def in_a_notebook(program: Program) -> str | None:
    """The page in a frame of its own, or None if Graphviz is not installed."""
    return Page(to_html(program))._repr_html_() if has_graphviz() else None


def listing(program: Program, stage: str = "built", *, feed: Feed | None = None, fetch_list: Refs | None = None) -> str:
    """The program as text, one op or kernel a line. The arguments are those of `to_dot`.

    >>> print(sg.viz.listing(main, "kernels", feed={"x": batch}))
    """
    check_stage(stage, "listing")
    check_program(program, "listing")
    if stage != "kernels":
        program, ops = ops_at(program, stage, fetch_list)
        return "\n".join(format_block(program.global_block(), ops=ops, declared=declared_for(program, ops)))
    return "\n".join(
        f"{'  ' * kernel.depth}#{index} {kernel.kind}"
        + (f" {kernel.output} = {' '.join(kernel.ops)}" if kernel.output else ":")
        + (f"  # {format_text(places(kernel.origins))}" if kernel.origins else "")
        for index, kernel in enumerate(kernels_of(program, feed, fetch_list))
    )
