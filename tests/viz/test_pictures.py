import json
import os
import re
import shutil
import subprocess
import sys
import xml.etree.ElementTree as ElementTree

import networkx
import numpy as np
import pytest

import staticgraph as sg
from staticgraph import viz

needs_dot = pytest.mark.skipif(shutil.which("dot") is None, reason="needs Graphviz's dot")
SVG = "{http://www.w3.org/2000/svg}"


def mlp(layers=2):
    main = sg.Program()
    with sg.program_guard(main, sg.Program()):
        h, y = sg.data("x", ["batch", 64]), sg.data("y", ["batch"], "int64")
        for i in range(layers):
            with sg.name_scope(f"block{i}"):
                h = h + sg.nn.Linear(32, 64)(sg.tanh(sg.nn.Linear(64, 32)(h)))
                h.name = f"h{i}"
        loss = sg.cross_entropy(h, y)
        loss.name = "loss"
        sg.optimizer.Adam().minimize(loss)
    return main


def fourth_derivative():
    main = sg.Program()
    with sg.program_guard(main, sg.Program()):
        u = x = sg.data("x", [16, 1])
        for m, n in [(1, 8), (8, 8), (8, 1)]:
            u = sg.tanh(u @ sg.create_parameter([m, n]) + sg.create_parameter([n]))
        for _ in range(4):
            (u,) = sg.gradients(u, x)
        sg.optimizer.Adam().minimize(sg.mean(u * u))
    return main


def recurrent():
    main = sg.Program()
    with sg.program_guard(main, sg.Program()):
        xs, w = sg.data("xs", ["time", 8]), sg.create_parameter([8], name="w")
        h, _ = sg.scan(lambda h, x: (sg.tanh(h * w + x), None), sg.zeros([8]), xs)
        sg.append_backward(sg.sum(h))
    return main


def branching():
    main = sg.Program()
    with sg.program_guard(main, sg.Program()):
        x = sg.data("x", [])
        (y,) = sg.while_loop(lambda v: v < 9, lambda v: [sg.cond(v > 1, lambda: v * x, lambda: sg.exp(v))], [x])
        sg.gradients(y, x)
    return main


def chain(length):
    main = sg.Program()
    with sg.program_guard(main):
        x = sg.data("x", [3])
        for _ in range(length):
            x = sg.sin(x)
    return main


def box_count(source):
    return len(re.findall(r"^\s*n\d+ \[", source, re.MULTILINE))


def dot(source, format):
    done = subprocess.run(["dot", f"-T{format}"], input=source.encode(), capture_output=True, check=True)
    assert not done.stderr
    return done.stdout.decode()


def texts(svg):
    return [(text.text or "").replace("\xa0", " ") for text in ElementTree.fromstring(svg).iter(f"{SVG}text")]


def tooltips(svg):
    return [link.get("{http://www.w3.org/1999/xlink}title") for link in ElementTree.fromstring(svg).iter(f"{SVG}a")]


@needs_dot
def test_a_small_program_shows_every_op_and_edge():
    main = sg.Program()
    with sg.program_guard(main, sg.Program()):
        x, w = sg.data("x", ["batch", 64]), sg.create_parameter([64, 2], name="w")
        sg.tanh(x @ w) * 0.5
        line = sys._getframe().f_lineno - 1
    layout = json.loads(dot(main.to_dot(), "json"))
    titles = {o["_gvid"]: re.search("<B>(.*?)</B>", o["label"])[1] for o in layout["objects"] if "nodes" not in o}
    edges = {(titles[edge["tail"]], titles[edge["head"]]) for edge in layout["edges"]}
    assert edges == {("x", "matmul"), ("w", "matmul"), ("matmul", "tanh"), ("tanh", "multiply(·, 0.5)")}
    svg = viz.to_svg(main)
    assert {"f32[batch,64]", "f32[batch,2]", "Legend"} <= set(texts(svg))
    assert sum(f"{__file__}:{line}" in tooltip for tooltip in tooltips(svg)) == 3


@needs_dot
@pytest.mark.parametrize("build", [mlp, lambda: mlp(40), fourth_derivative, recurrent, lambda: chain(500)])
def test_default_pictures_fit_a_screen(build):
    source = build().to_dot()
    assert box_count(source) <= 60
    _, _, width, height = map(float, json.loads(dot(source, "json"))["bb"].split(","))
    assert width < 1440 and height < 1000


def test_phases_are_told_apart():
    source = fourth_derivative().to_dot()
    titles = re.findall(r"phase\d+ \[.*?<B>(.*?)</B>", source)
    orders = [f"Gradient, order {order}" for order in range(1, 6)]
    assert titles == ["Forward", *orders[:4], "Forward, on order 4", orders[4], "Optimizer"]
    fills = set(re.findall(r'^\s*n\d+ \[.*fillcolor="#(\w+)"', source, re.MULTILINE))
    greys = sorted(np.dot(list(bytes.fromhex(fill)), [0.299, 0.587, 0.114]) for fill in fills)
    assert len(greys) == 4 and min(np.diff(greys)) > 20


def test_folded_boxes_count_every_op():
    boxes = re.findall(r"^\s*n\d+ \[.*?>([\d,]+) ops", chain(5000).to_dot(), re.MULTILINE)
    assert 1 < len(boxes) <= 12 and sum(int(count.replace(",", "")) for count in boxes) == 5000


@pytest.mark.parametrize("max_nodes", [3, 4, 7, 20, 59, 61, 150])
def test_max_nodes_is_a_limit(max_nodes):
    for program in (mlp(12), branching(), chain(200)):
        assert 0 < box_count(program.to_dot(max_nodes=max_nodes)) <= max_nodes


def test_everything_is_drawn_on_request():
    assert box_count(chain(59).to_dot()) == 60
    assert box_count(chain(3000).to_dot(max_nodes=None)) == 3001


def test_depth_opens_scopes():
    shut, opened = mlp().to_dot(depth=0), mlp().to_dot(depth=1)
    assert "<B>block0</B>" in shut and "<B>linear_0</B>" not in shut
    assert "label=<block0>" in opened and "<B>linear_0</B>" in opened


def test_around_shows_only_the_neighbours():
    main = chain(100)
    source = main.to_dot(around="sin_50", depth=2)
    assert set(re.findall(r"(sin_\d+): f32\[3\] =", source)) == {f"sin_{i}" for i in range(48, 53)}
    assert source.count("1 edge not shown") == 2
    assert box_count(main.to_dot(around=main.global_block().var("x"), depth=90, max_nodes=10)) == 10


@needs_dot
def test_sub_blocks_are_boxes():
    assert {"scan, length time", "scan, length time, in reverse", "carry, from 0"} <= set(
        texts(viz.to_svg(recurrent()))
    )
    shown = set(texts(viz.to_svg(branching(), max_nodes=None)))
    assert {"while_loop", "condition", "body", "cond", "if true", "if false", "exp"} <= shown


class Stack(sg.nn.Layer):
    def __init__(self, depth):
        super().__init__()
        self.blocks = [sg.nn.TransformerEncoderLayer(8, 2, 16) for _ in range(depth)]
        self.act, self.head = sg.nn.ReLU(), sg.nn.Sequential(sg.nn.LayerNorm(8), sg.nn.Linear(8, 3))

    def forward(self, x):
        for block in self.blocks:
            x = self.act(block(x))
        return self.head(self.act(x))


def transformer(depth=2):
    with sg.program_guard(main := sg.Program(), sg.Program()):
        loss = sg.cross_entropy(Stack(depth)(sg.data("x", ["batch", 4, 8])), sg.data("y", ["batch", 4], "int64"))
        loss.name = "loss"
        sg.optimizer.AdamW(1e-3).minimize(loss)
    return main


def box_titles(source):
    return re.findall(r"^\s*n\d+ \[.*?<B>(.*?)</B>", source, re.MULTILINE)


def frame_titles(source):
    return re.findall(r"label=<([^<>]+)>", source)


def has_cycle(source):
    return not networkx.is_directed_acyclic_graph(networkx.DiGraph(re.findall(r"(n\d+) -> (n\d+)", source)))


def test_each_call_of_a_layer_is_a_box_under_its_attributes_name():
    main = transformer()
    for program in (main, main.clone(), sg.Program.from_json(main.to_json()), sg.passes.decompose(main)):
        titles = box_titles(program.to_dot(stage="forward", depth=1))
        assert titles[2:8] == ["blocks.0", "act", "blocks.1", "act", "act", "head"]
        source = program.to_dot(depth=2, max_nodes=None)
        assert box_titles(source).count("dropout") == 2 * 2 * 3 and "1: Linear" in box_titles(source)
        assert not has_cycle(source)
    assert "stack_0/transformer_encoder_layer_1/multi_head_attention_1/linear_6/linear_0" in main.variables


def test_a_name_scope_that_is_entered_again_makes_no_cycle():
    with sg.program_guard(main := sg.Program()):
        y = x = sg.data("x", [3])
        for name in "aba":
            with sg.name_scope(name):
                y = sg.sin(sg.cos(y))
        with sg.name_scope("b"):
            sg.tanh(x)
    assert box_titles(source := main.to_dot(depth=0)) == ["x", "a", "b", "a"] and not has_cycle(source)


def test_scope_opens_one_layer():
    main = transformer(11)
    source = main.to_dot(scope="blocks.1.self_attn", stage="forward")
    assert frame_titles(source) == ["q_proj", "k_proj", "v_proj", "out_proj"]
    assert box_titles(source).count("linear") == 4 and "act" in box_titles(source) and "linear_6.w_0" in source
    for name in ("stack_0/blocks.1/self_attn", "transformer_encoder_layer_1/multi_head_attention_1"):
        assert main.to_dot(scope=name, stage="forward") == source
    assert "attention_grad" in main.to_dot(scope="blocks.1.self_attn")
    assert box_titles(main.to_dot(scope="norm1", stage="forward")).count("layer_norm") == 11
    assert box_titles(mlp().to_dot(scope="block1", stage="forward")).count("linear") == 2
    assert "matmul" in mlp().to_dot(scope="block1", stage="kernels")
    with pytest.raises(sg.Error, match="did you mean 'blocks.1.self_attn'"):
        main.to_dot(scope="blocks.1.self_atn")


def test_what_a_composite_became_has_a_frame():
    with sg.program_guard(main := sg.Program()):
        x = sg.data("x", [3])
        y = sg.composite("mine")(lambda x: sg.tanh(sg.softmax(x)))(sg.softmax(sg.softmax(x)))
        sg.gradients(y, x)
    assert frame_titles(main.to_dot()) == []
    for program in (main, sg.Program.from_json(main.to_json())):
        titles = frame_titles(program.to_dot(stage="decomposed", max_nodes=None))
        assert titles[:4] == ["softmax", "softmax", "mine", "softmax"] and "gradient of softmax" in titles
    assert frame_titles(sg.passes.decompose(main, whitelist="mine").to_dot()) == ["mine"]


AWKWARD = [
    'say "hi"', "back\\slash\\", "\\N\\G\\n\\l", "a:b:c", "<b>x</b>", "<x>", "&amp; & &#65;", "two\nlines", "权重 矩阵",
    "a]b[{|}", "it's -- 100%",
]  # fmt: skip


@needs_dot
@pytest.mark.parametrize("options", [{}, {"depth": 0}])
def test_names_come_out_as_they_are(options):
    for name in AWKWARD:
        main = sg.Program()
        with sg.program_guard(main, sg.Program()):
            x = sg.data(name, [f"D{name}"])
            with sg.name_scope(f"S{name.replace('/', '')}"):
                sg.sin(sg.cos(x))
        svg = viz.to_svg(main, **options)
        shown = "\n".join(texts(svg))
        assert f"\n{name}\n" in shown and f"\nS{name.replace('/', '')}\n" in shown and f"f32[D{name}]" in shown
        assert f"data {name}: f32[D{name}]" in tooltips(svg)


@needs_dot
def test_names_that_svg_cannot_hold_are_spelt_out():
    main = sg.Program()
    with sg.program_guard(main):
        sg.data("nul\0 bell\a \ud800", [1]) + sg.data("long" * 10_000, [1]) + sg.data("\n", [1]) + sg.data(" ", [1])
    assert "nul\\x00 bell\\x07 \\ud800" in texts(viz.to_svg(main))


def test_the_text_is_the_same_in_every_process():
    code = "import tests.viz.test_pictures as t; print(t.mlp(9).to_dot(), t.branching().to_dot(), end='')"
    paths = os.pathsep.join(sys.path)
    environment = os.environ | {"PYTHONPATH": paths, "PYTHONHASHSEED": "7", "PYTHONIOENCODING": "utf-8"}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, check=True)
    assert done.stdout.decode() == f"{mlp(9).to_dot()} {branching().to_dot()}"


def test_stages():
    main = mlp()
    lines = {stage: viz.listing(main, stage) for stage in ("built", "forward", "backward", "decomposed", "kernels")}
    assert lines["built"] == str(main)
    assert "cross_entropy(" in lines["forward"] and "@GRAD" not in lines["forward"]
    assert "@GRAD" in lines["backward"] and "update(" not in lines["backward"]
    assert set(re.findall(r"= (\w+)\(", lines["decomposed"])) <= sg.passes.PRIMITIVES
    assert 0 < len(lines["kernels"].splitlines()) < len(lines["decomposed"].splitlines()) / 3
    assert "matmul" in lines["kernels"] and "test_pictures.py:" in lines["kernels"]
    assert "Gradient" not in main.to_dot(stage="forward") and "Optimizer" not in main.to_dot(stage="backward")
    assert box_count(main.to_dot(stage="kernels", max_nodes=None)) == len(lines["kernels"].splitlines())
    test = viz.listing(main.clone(for_test=True), fetch_list=["h0"])
    assert "block0" in test and "block1" not in test and "data y" not in test


@needs_dot
def test_files_by_suffix(tmp_path):
    main = chain(2)
    for name, magic in {"a.dot": b"digraph", "a.svg": b"<?xml", "a.PNG": b"\x89PNG", "a.pdf": b"%PDF"}.items():
        assert main.to_dot(tmp_path / name) == main.to_dot()
        assert (tmp_path / name).read_bytes().startswith(magic)
    assert "<svg" in main._repr_svg_() and "<svg" in sg.Program()._repr_svg_()


def test_without_graphviz(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    main = chain(2)
    assert main.to_dot(tmp_path / "a.dot") and main._repr_svg_() is None
    with pytest.raises(ImportError, match="apt install graphviz"):
        main.to_dot(tmp_path / "a.svg")
    assert not (tmp_path / "a.svg").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"path": "a.jpeg"}, "expected a .dot, .svg, .png or .pdf"),
        ({"path": 3}, "expected a path"),
        ({"stage": "fused"}, "expected a stage"),
        ({"depth": -1}, "at least 0 for depth"),
        ({"max_nodes": 0}, "at least 1 for max_nodes"),
        ({"around": "los"}, "did you mean 'loss'"),
        ({"around": "loss@GRAD", "stage": "forward"}, "no part of the 'forward' stage"),
        ({"scope": "encoder"}, "no layer or name scope 'encoder'; it has 'block0', 'block1'"),
        ({"scope": 1}, "expected a name"),
        ({"scope": "block0", "around": "loss"}, "`around` by itself"),
        ({"around": "loss", "stage": "kernels"}, "kernels have no variables"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(sg.Error, match=message):
        mlp().to_dot(**options)


def test_networkx():
    graph = mlp().to_networkx()
    assert networkx.is_directed_acyclic_graph(graph) and networkx.is_bipartite(graph)
    assert graph.nodes["x"] == {"kind": "data", "block": 0, "shape": ("batch", 64), "dtype": "float32"}
    (op,) = graph.predecessors("loss")
    assert graph.nodes[op]["type"] == "cross_entropy" and set(graph.predecessors(op)) == {"h1", "y"}
    assert "y" not in networkx.ancestors(graph, "h1")
    graph = recurrent().to_networkx()
    (tanh,) = [node for node, op_type in graph.nodes(data="type") if op_type == "tanh"]
    assert networkx.is_directed_acyclic_graph(graph)
    assert networkx.has_path(graph, "w", tanh) and networkx.has_path(graph, tanh, "w@GRAD")
