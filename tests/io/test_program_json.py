"""A program as JSON: what it keeps, and what its reader refuses."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import staticgraph as sg
from staticgraph.io import values
from staticgraph.io.opening import open_file
from staticgraph.ir import dims
from staticgraph.ops.inference import exact_key
from tests.support.op_table import CASES
from tests.support.saved_files import (
    LOOPS_FEED,
    batch,
    classifier,
    loops,
    loops_formulas,
    state_of,
    table_program,
    trained,
)


def reloaded(program):
    return sg.Program.from_json(program.to_json())


def facts(program):
    variables = [
        (v.name, v.kind, v.spec, v.stop_gradient, v.has_generated_name, v.primary.name, exact_key(v.initial))
        for v in program.list_vars()
    ]
    ops = [
        (op.type, Path(op.source).name, op.origin[1:], exact_key(tuple(op.attrs.items())))
        for block in program.blocks
        for op in block.ops
    ]
    blocks = [(block.parent_idx, block.is_loop) for block in program.blocks]
    latest = {slot.name: value.name for slot, value in program.latest.items()}
    return set(variables), ops, blocks, latest, program.training, program.stream, program.random_seed, str(program)


@pytest.mark.parametrize("make", [classifier, loops])
def test_a_loaded_program_is_the_same(make):
    model = make()
    main, passes = model.main, sg.passes
    for program in (main, model.startup, main.clone(for_test=True), passes.simplify(main), passes.decompose(main)):
        loaded = reloaded(program)
        assert facts(loaded) == facts(program)
        assert loaded.bypassed == program.bypassed
        assert loaded.to_json() == program.to_json()


def test_every_op_and_its_gradient_is_saved():
    for case in CASES:
        program, _, _ = table_program(case, dynamic=True)
        assert facts(reloaded(program)) == facts(program), case.id


def test_loaded_loops_compute_their_formulas(backend):
    model, exe = loops(), sg.Executor(backend)
    exe.run(reloaded(model.startup))
    expected = loops_formulas()
    np.testing.assert_equal(exe.run(reloaded(model.main), LOOPS_FEED, list(expected)), list(expected.values()))
    assert exe.scope["w"].tolist() == [1, -4]


@pytest.mark.parametrize("seed", [None, 7])
def test_a_loaded_program_trains_bit_for_bit(seed):
    model = classifier(seed)
    expected = state_of(trained(model))
    model.main, model.startup = reloaded(model.main), reloaded(model.startup)
    np.testing.assert_equal(state_of(trained(model)), expected)


def test_building_on_a_loaded_program_is_like_building_on_the_original():
    model = classifier(1)
    results = []
    for main, startup in ((reloaded(model.main), reloaded(model.startup)), (model.main, model.startup)):
        with sg.program_guard(main, startup):
            logits, weight = main.global_block().var(model.logits.name), main.all_parameters()[0]
            more = sg.nn.Linear(3, 2)(sg.dropout(logits, 0.5)).sum() + weight.sum()  # the updated weight
            (grad,) = sg.gradients(more, weight)
        exe = sg.Executor("numpy")
        exe.run(startup)
        results.append((grad.name, [p.name for p in main.all_parameters()], exe.run(main, batch(0), [more, grad])))
    np.testing.assert_equal(*results)


def test_names_that_a_pass_merged_still_fetch():
    program = sg.Program()
    with sg.program_guard(program):
        x = sg.data("x", [])
        first, second = x * x, x * x
    assert sg.Executor("numpy").run(reloaded(sg.passes.simplify(program)), {"x": 3}, [first.name, second.name]) == [
        9,
        9,
    ]


def test_values_keep_their_bits():
    n, m = dims.symbol("n"), dims.symbol("x.0", "unnamed")
    for value in (
        (1, 1.0, True, 0.0, -0.0, 5e-324, np.inf, -np.inf, np.nan, 2**63 - 1, None, 'a"\n\ud800', ((),)),
        (np.dtype("int32"), np.array([[-0.0, np.nan]], "float32"), np.zeros((0, 3), "bool"), np.array(7)),
        (2 * n * m - 1, (n + 1) // 2, dims.maximum(n - 3, 0), dims.minimum(n, m), *dims.broadcast_shapes((n,), (m,))),
    ):
        text = json.dumps(values.encode(value), allow_nan=False)
        assert exact_key(values.decode(json.loads(text), {})) == exact_key(value)


EDITORS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "bom": lambda text: "\ufeff" + text,
    "bom in bytes": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "tabs": lambda text: json.dumps(json.loads(text), indent="\t", ensure_ascii=False),
    "sorted keys": lambda text: json.dumps(json.loads(text), sort_keys=True, separators=(",", ":")),
    "reversed keys": lambda text: json.dumps(json.loads(text, object_pairs_hook=lambda pairs: dict(pairs[::-1]))),
    "numbers as doubles": lambda text: json.dumps(json.loads(text, parse_int=lambda digits: int(float(digits)))),
}


@pytest.mark.parametrize("editor", EDITORS)
def test_a_file_saved_again_by_an_editor_loads_the_same(editor, tmp_path):
    program = loops().main
    with sg.program_guard(program):
        sg.data("größe 😀", [1])
    text = program.to_json()
    edited = EDITORS[editor](text)
    (tmp_path / "file").write_bytes(edited if isinstance(edited, bytes) else edited.encode())
    assert sg.Program.from_json(edited).to_json() == open_file(tmp_path / "file").program.to_json() == text


def test_an_edit_needs_the_checksum_removed():
    text = classifier().main.to_json().replace('"training": true', '"training": false')
    with pytest.raises(ValueError, match="does not match its checksum"):
        sg.Program.from_json(text)
    assert not sg.Program.from_json(json.dumps({k: v for k, v in json.loads(text).items() if k != "sha256"})).training


def first_op(program, type):
    return next(op for op in program["ops"] if op["type"] == type)


def set_attr(type, name, value):
    def edit(program):
        op = first_op(program, type)
        op["attrs"] = list((dict(op.get("attrs", [])) | {name: value}).items())

    return edit


def declaring(**changes):
    return lambda program: program["declarations"].append(
        {"kind": "state", "name": "new", "dtype": "int64", "shape": [2]} | changes
    )


def nested(depth, wrap, item):
    for _ in range(depth):
        item = wrap(item)
    return item


def in_cond(op):
    block = {"arguments": [], "ops": [op], "results": []}
    return {"type": "cond", "inputs": [], "outputs": [], "origin": 0, "blocks": [block]}


SCALAR = {"array": {"dtype": "float32", "shape": [], "base64": "AAAAAA=="}}
SUMS = [{"sum": [[1, {"named": f"n{i}"}], [1]]} for i in range(30)]
REFUSALS = [
    ("no op type 'os.system'", lambda p: p["ops"][0].update(type="os.system")),
    ("unknown key 'inputz'", lambda p: p["ops"][0].update(inputz=[])),
    ("has not defined it", lambda p: p["ops"].reverse()),
    ("a name that nothing else has", lambda p: p["ops"].append(p["ops"][0])),
    ("gives f64", lambda p: first_op(p, "scan")["outputs"][0].update(shape=[3])),
    ("lacks its sub-blocks", lambda p: first_op(p, "scan").pop("blocks")),
    ("takes no sub-blocks", lambda p: p["ops"][0].update(blocks=[{"arguments": [], "ops": [], "results": []}])),
    ("nest 24 deep", lambda p: p["ops"].append(nested(40, in_cond, {}))),
    ("does not follow the latest value", lambda p: first_op(p, "update")["inputs"].reverse()),
    ("out of range", lambda p: p["ops"].append({
        "type": "slice", "inputs": ["w"], "outputs": [], "origin": 0,
        "attrs": [["starts", [1]], ["steps", [1]], ["sizes", [2]]],
    })),
    ("as its attr 'length'", set_attr("scan", "length", 2**70)),
    ("as its attr 'reverse'", set_attr("scan", "reverse", "no")),
    ("no data has the dims", set_attr("scan", "length", {"named": "nowhere"})),
    ("nested more than 32", set_attr("scan", "length", nested(100, lambda item: [item], 1))),
    ("the bytes of a float32 array", set_attr("constant", "value", {"array": SCALAR["array"] | {"shape": [10**12]}})),
    ("keeps for itself", declaring(name="grad/random/seed", kind="data")),
    ("initial value", declaring(initial=SCALAR)),
    ("no fixed shape", declaring(shape=[{"named": "n"}])),
    (r"2\*\*59", declaring(shape=[2**40, 2**40, 0])),
    ("at most 32 axes", declaring(shape=[1] * 33)),
    ("more than 1024 terms", declaring(kind="data", shape=SUMS)),
    ("expands into too many ops", lambda p: (declaring(shape=[1, 10**9], dtype="float32")(p), p["ops"].append({
        "type": "overlap_add", "inputs": ["new"], "outputs": [], "origin": 0,
        "attrs": [["shape", [10**9]], ["axes", [0]], ["strides", [1]], ["dilations", [1]]],
    }))),
]  # fmt: skip


@pytest.mark.parametrize(("message", "edit"), REFUSALS, ids=[message for message, _ in REFUSALS])
def test_a_malformed_program_is_refused(message, edit):
    document = json.loads(loops().main.to_json())
    del document["sha256"]
    edit(document["program"])
    with pytest.raises(sg.Error, match=message):
        sg.Program.from_json(json.dumps(document))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "damaged or cut short"),
        (b"\xff\xff\xff", "damaged or cut short"),
        ("9" * 5000, "damaged or cut short"),
        ("[" * 100_000, "nested too deeply"),
        ("[]", "expected the format"),
        ('{"format": 1, "format": 2}', "a key twice"),
        ('{"format": "staticgraph.program", "version": 3}', "up to version 2, got version 3; upgrade"),
        (None, "expected JSON text"),
    ],
    ids=range(8),
)
def test_other_text_is_refused(text, message):
    with pytest.raises(sg.Error, match=f"from_json: .*{message}"):
        sg.Program.from_json(text)


def test_python_code_is_not_saved(tmp_path):
    for make, message in (
        (lambda: sg.custom_op("double", lambda a: a * 2), "custom op 'double'"),
        (lambda: sg.custom_vjp(lambda a: a * 2, lambda inputs, outputs, grads: grads), "custom_vjp"),
    ):
        program = sg.Program()
        with sg.program_guard(program):
            make()(sg.data("x", [2]))
        with pytest.raises(NotImplementedError, match=f"{message}.* is Python code"):
            program.to_json()


@pytest.mark.slow
def test_fifty_thousand_chained_ops():
    program = sg.Program()
    with sg.program_guard(program):
        y = sg.data("x", [], "int64")
        for _ in range(50_000):
            y = y + 1
    loaded = reloaded(program)
    assert sg.Executor("numpy").run(loaded, {"x": 1}, [y.name]) == [50_001]


def test_a_program_is_pickled_with_its_startup_program_and_its_variables():
    main = sg.Program()
    with sg.program_guard(main, sg.Program()):
        x = sg.data("x", ["n"])
        y = x * sg.create_parameter([], initializer=3)
    program, x, y = pickle.loads(pickle.dumps((main, x, y)))
    exe = sg.Executor("numpy")
    exe.run(program.startup)
    assert exe.run(program, {x: [1, 2]}, [y])[0].tolist() == [3, 6]
    with sg.program_guard(main):
        sg.custom_op("twice", lambda a: 2 * a)(main.find("x"))
    with pytest.raises(sg.Error, match="twice"):
        pickle.dumps(main)
