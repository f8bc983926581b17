"""The `python` blocks of each page run in order, as one script, in a fresh process and an empty folder."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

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


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if script_of(page).strip()]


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
