"""The explorer page, in headless Chromium."""

import html
import os
import shutil

import numpy as np
import pytest

import staticgraph as sg
from tests.support.browser import CHROMIUM, open_browser
from tests.viz.test_pictures import AWKWARD, branching, chain, fourth_derivative, needs_dot, recurrent, transformer

pytestmark = needs_dot


@pytest.fixture(scope="module")
def browser():
    if CHROMIUM is None or os.name != "posix":
        pytest.skip("needs Chromium")
    with open_browser() as opened:
        yield opened


@pytest.fixture
def page(browser, tmp_path):
    def open_page(program, **options):
        program.to_html(tmp_path / "page.html", **options)
        browser.open(tmp_path / "page.html")
        return browser

    return open_page


def links(browser, heading):
    """The titles of the panel's links under a heading."""
    return browser.evaluate(f"""{{
        const found = [];
        let item = [...document.querySelectorAll("#panel h3")].find((e) => e.textContent === "{heading}");
        while ((item = item.nextElementSibling)?.matches("p, .link")) found.push(item.firstChild.textContent);
        found
    }}""")


@pytest.mark.slow
def test_an_attention_layers_gradient_is_three_clicks_away_among_5000_ops(page):
    main = transformer(27)
    browser = page(main)
    assert len(main.global_block().ops) > 5000 and len(browser.texts(".box")) < 160
    assert len(browser.seen("Network.requestWillBeSent")) == 1  # the page itself
    run = next(text for text in browser.texts(".box.backward b") if text.startswith("head … "))
    browser.click(".box.backward b", run)
    browser.click(".box.backward b", "blocks.25")
    assert [text for text in browser.texts(".backward:not(.port) b") if "#" in text] == [
        f"dropout #{n}" for n in (3, 2, 1)
    ]
    browser.click(".box.backward b", "self_attn")
    assert browser.texts("#trail button") == ["Overview", run, "blocks.25", "self_attn"]
    assert {"attention_grad", "q_proj", "out_proj"} <= set(browser.texts(".box.backward b"))
    assert "scaled_dot_product_attention" in browser.texts(".box.forward b")
    browser.press("Escape")
    assert browser.texts("#trail button") == ["Overview", run, "blocks.25"]
    browser.click("#back", "←")
    assert browser.texts("#trail button")[-1] == "self_attn"


def test_an_op_shows_its_details_and_leads_to_its_neighbours(page):
    with sg.program_guard(main := sg.Program(), sg.Program()):
        hidden = sg.nn.Linear(4, 5)(sg.data("x", ["batch", 4]))
        shares = sg.softmax(hidden, axis=0)
        sg.append_backward(sg.sum(sg.sin(shares) * shares))
    shares.name, line = "shares", shares.op.source.line
    browser = page(main)
    browser.click(".box b", "softmax")
    (panel,) = browser.texts("#panel")
    for text in (f"test_page.py:{line}", "shares = sg.softmax(hidden, axis=0)", "axis 0", "shares f32[batch,5]"):
        assert text in panel
    assert links(browser, "Users")[:2] == ["sin", "multiply"] and links(browser, "Inputs") == ["linear"]
    browser.click("#panel .link b", "linear")
    assert browser.texts(".selected b") == ["linear"] and browser.texts("#trail button")[-1] == "linear_0"
    browser.click("#panel .link b", "linear_0.w_0")
    assert links(browser, "Gradient of the result") == ["matmul"]
    browser.click("#panel .link b", "matmul")
    assert "linear_0.w_0@GRAD f32[4,5]" in browser.texts("#panel")[0]
    assert links(browser, "The result is the gradient of") == ["linear_0.w_0"]
    assert links(browser, "Forward op") == ["linear"]


def test_a_value_in_a_loop_leads_to_its_gradient_and_out_of_the_loop(page):
    browser = page(recurrent())
    browser.click(".box b", "scan, length time")
    browser.click(".box b", "multiply")
    assert links(browser, "Inputs") == ["carry, from 0", "w"]
    browser.click(".box b", "tanh")
    assert links(browser, "Ops of its gradient") == ["tanh_grad"] and len(browser.texts(".edge.carry")) == 1


def test_searching_by_name_and_by_line(page):
    main = transformer(2)
    browser = page(main)

    def search(text):
        browser.evaluate("document.activeElement.blur()")
        browser.press("/")
        browser.type(text)
        return browser.texts("#panel .link b")

    assert search("blocks.1 self_attn attention_grad") == ["attention_grad"]
    assert browser.texts(".found b") == ["blocks.1"]
    assert search(f"test_pictures.py:{main.find('loss').op.source.line} forward") == ["cross_entropy"]
    assert search("(nothing") == [] and browser.texts("#panel h3") == ["No match"]
    search("linear_7.w_0")
    browser.press("Enter")
    assert browser.texts(".selected b") == ["linear_7.w_0"]
    assert browser.texts("#trail button") == ["Overview", "blocks.1", "self_attn", "k_proj"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "stage"),
    [(fourth_derivative, "built"), (branching, "decomposed"), (recurrent, "kernels"), (lambda: chain(1100), "built")],
)
def test_every_op_has_a_box_in_a_pane_of_few(page, build, stage):
    browser = page(build(), stage=stage)
    assert browser.evaluate("""
        const some = (rows) => rows.filter((_, i) => i % Math.ceil(rows.length / 12) === 0);
        panes.every((pane) => pane.boxes.length <= 50) && nodes.every((node) => node.box)
        && some(panes).every((pane) => (go(pane), pane.element.isConnected))
        && some(nodes).every((node) => (select(node), node.box.element.matches(".selected")))
    """)


def test_a_profile_shades_the_boxes(page):
    with sg.program_guard(main := sg.Program()):
        x = sg.data("x", [200, 200])
        y = sg.sin((x @ x @ x)[0, 0])
    profile = sg.profile(main, sg.Executor("numpy"), {x: np.ones((200, 200))}, [y], runs=3)
    browser = page(profile)
    shares = [float(text.rstrip("%")) for text in browser.texts(".box em")]
    assert sum(shares) == pytest.approx(100, abs=0.3) and links(browser, "Slowest")[0] == "matmul"
    colours = "[...document.querySelectorAll('.box.forward')].map((e) => getComputedStyle(e).backgroundColor)"
    assert len(set(browser.evaluate(colours))) > 1
    browser.click("#heat", " Time")
    assert len(set(browser.evaluate(colours))) == 1


def test_names_stay_text(page):
    names = [*AWKWARD, "<\\/script>", "<!--<script>", "<img src=x onerror=document.write(1)>", "{data}\u2028"]
    with sg.program_guard(main := sg.Program()):
        for name in names:
            with sg.name_scope(name.replace("/", "")):
                sg.Print(sg.sin(sg.data(name.replace("/", ""), [name])), "</script><img src=x>")
    browser = page(main)
    assert sorted(browser.texts(".box b")) == sorted(2 * [name.replace("/", "") for name in names])
    browser.evaluate("select(nodes.at(-1))")
    assert "</script><img src=x>" in browser.texts("#panel")[0]
    assert browser.texts("img") == [] and len(browser.texts("script")) == 2


def test_in_a_notebook_it_is_a_frame_that_runs(browser, tmp_path):
    main = chain(2)
    frame = main._repr_html_()
    assert frame == main.to_html()._repr_html_() and html.escape(main.to_html()) in frame
    # The frame is sandboxed, so it has to say itself what it shows.
    report = "<script>parent.postMessage(document.querySelector('#panes').textContent, '*')</script>"
    listen = "<script>shown = new Promise((done) => (onmessage = (event) => done(event.data)))</script>"
    (tmp_path / "notebook.html").write_text(listen + frame.replace("&lt;/body&gt;", html.escape(report)), "utf-8")
    browser.open(tmp_path / "notebook.html")
    assert browser.evaluate("shown").count("sin") == 2


def test_an_empty_program(page):
    assert page(sg.Program()).texts("#panel") == ["The program is empty"]


def test_the_page_is_the_same_each_time_and_names_no_folder():
    text = transformer().to_html()
    assert text == transformer().to_html() and os.path.dirname(__file__) not in text and len(text) < 150_000


def test_what_it_needs(tmp_path, monkeypatch):
    with pytest.raises(sg.Error, match="to_html: expected a path"):
        chain(2).to_html(3)
    monkeypatch.setattr(shutil, "which", lambda name: None)
    assert chain(2)._repr_html_() is None
    with pytest.raises(ImportError, match="apt install graphviz"):
        chain(2).to_html(tmp_path / "page.html")
    assert not list(tmp_path.iterdir())
