"""Check that the package trains the digits example when it is installed outside the checkout.

It is installed from a wheel built from the sdist and from a git URL (so: the last commit), and is run in a
folder that has its own executor.py and passes.py. Its dependencies come from the environment that runs this.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TRAIN = """
import runpy, sys, staticgraph, staticgraph.executor, staticgraph.passes
for module in (staticgraph, staticgraph.executor, staticgraph.passes):
    assert module.__file__.startswith(sys.argv[1]), module.__file__
sys.argv = ["digits.py"]
runpy.run_path("digits.py", run_name="__main__")
"""


def python(*arguments: object, **options: object) -> str:
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return done.stdout


def check(source: str, folder: Path) -> None:
    site, work = folder / "site", folder / "work"
    python("-m", "pip", "install", "--quiet", "--no-deps", "--target", site, source)
    work.mkdir()
    for name in ("executor.py", "passes.py"):
        (work / name).write_text(f"raise RuntimeError('the library imported the user\\'s {name}')\n")
    shutil.copy(ROOT / "examples" / "digits.py", work)
    environment = os.environ | {"PYTHONPATH": str(site), "STATICGRAPH_CACHE_DIR": str(folder / "cache")}
    print(f"{folder.name}:", python("-c", TRAIN, site, cwd=work, env=environment).strip())
    if not list(work.glob("*.dot")):
        sys.exit("the example wrote no DOT file")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        python("-m", "build", "--outdir", folder / "dist", ROOT)  # builds the sdist, and the wheel from that
        (wheel,) = (folder / "dist").glob("*.whl")
        check(str(wheel), folder / "wheel")
        check(f"git+{ROOT.as_uri()}", folder / "git")


if __name__ == "__main__":
    main()
