"""The `python` blocks of each page run in order, as one script, in a fresh process and an empty folder."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import staticgraph as sg
from staticgraph.passes.pipeline import PASS_NAMES
from tools import stages

ROOT = Path(__file__).parents[2]


def script_of(page):
    """The page with every line outside its blocks blanked, so that a traceback gives the page's line numbers."""
    lines, indent = [], None
    for line in page.read_text(encoding="utf-8").splitlines():
        if line.strip().startswith("```"):
            indent = line.index("`") if line.strip() == "```python" else None
            lines.append("")
        else:
            lines.append("" if indent is None else line[indent:])
    return "\n".join(lines)


ALL_PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [page for page in ALL_PAGES if script_of(page).strip()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_runs(page, tmp_path):
    run_page(script_of(page), page.stem, tmp_path)


def run_page(code, name, tmp_path):
    if "import torch" in code and find_spec("torch") is None:
        pytest.skip("needs torch")
    if 'backend="xla"' in code and find_spec("jax") is None:
        pytest.skip("needs jax")
    script = tmp_path / f"page_{name}.py"  # a file, because to_static reads its functions' source
    script.write_text(code, encoding="utf-8")
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"MPLBACKEND": "Agg", "PYTHONPATH": path}
    done = subprocess.run(
        [sys.executable, script], cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr


def test_the_listings_of_the_architecture_page_are_current():
    assert stages.PAGE.read_text("utf-8") == stages.render(), "run `python -m tools.stages`"


def test_the_architecture_page_names_every_pass():
    assert [name for name in PASS_NAMES if f"`{name}`" not in stages.PAGE.read_text("utf-8")] == []


@pytest.mark.slow
@pytest.mark.parametrize(("page", "labels"), [("README.md", np.eye(2)), ("docs/from-pytorch.md", np.arange(2))])
def test_the_three_lines_for_a_pytorch_model(page, labels):
    """They are the only `py` blocks, and leave out the training loop."""
    torch = pytest.importorskip("torch")
    (block,) = re.findall(r"```py\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    *recording, copying = block.splitlines()
    module, exe = torch.nn.Linear(2, 2), sg.Executor("numpy")
    before = module.weight.tolist()
    with sg.program_guard(main := sg.Program(), startup := sg.Program()):
        x, y = sg.data("x", [2, 2]), sg.data("y", labels.shape, "float32" if labels.ndim == 2 else "int64")
        names = {"sg": sg, "module": module, "example_x": torch.ones(2, 2), "x": x, "y": y, "exe": exe}
        exec("\n".join(recording), names)
    exe.run(startup)
    exe.run(main, {x: np.eye(2), y: labels})
    exec(copying, names)
    assert module.weight.tolist() != before


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_and_paths_lead_somewhere():
    broken = []
    for page in ALL_PAGES:
        text = page.read_text("utf-8")
        for path, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", re.sub(r"`[^`\n]+`", "", text)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append((page.name, path, anchor))
        paths = re.findall(r"`((?:staticgraph|passes|executor|tests|tools|examples)/[\w./]*)`", text)
        broken += [(page.name, path) for path in paths if not (ROOT / path).exists()]
    assert broken == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [page.name for page in ALL_PAGES[1:] if f"| [{page.stem}](docs/{page.name}) |" not in readme] == []
