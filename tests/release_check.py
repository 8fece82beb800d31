"""Builds the last commit as a release, and tests it as installed. `make release-check` runs this; it takes minutes.

The wheel is built from the sdist, and installed with the oldest dependencies that pyproject.toml allows. A git URL is
installed under the newest Python with the newest dependencies. Each is used as a user would, first without the extras
and then with them, and then runs the tests.
"""

import argparse
import os
import re
import subprocess
import sys
import tarfile
import tempfile
import tomllib
import zipfile
from itertools import chain
from pathlib import Path

from installed_use import use_with_extras, use_without_extras

ROOT = Path(__file__).resolve().parents[1]
TEST_TOOLS = ["pytest", "hypothesis", "httpx", "pandas", "polars", "playwright", "moto[server]", "babel", "grimp"]
_TORCHRUN = "from torch.distributed.run import main\nmain()\n"
_NEEDS_TORCH = re.compile(r"^(import|from) torch\b", re.MULTILINE)


def oldest(requirement):
    """`numpy>=1.26` becomes `numpy==1.26`: exactly the release that we promise to work with."""
    if ">=" not in requirement.partition(";")[0]:
        raise SystemExit(f"{requirement} declares no oldest version")
    return requirement.replace(">=", "==", 1)


def run(*command, **settings):
    print("+", *command, flush=True)
    return subprocess.run([str(word) for word in command], check=True, **settings)


def environment(python, folder, *flags):
    run(python, "-m", "venv", *flags, folder)
    return folder / "bin/python"


def install(python, *requirements):
    run(python, "-m", "pip", "install", "--quiet", "--prefer-binary", "--no-compile", *requirements)


def require_same(archive, found, expected):
    if found != expected:
        raise SystemExit(f"{archive.name} lacks {sorted(expected - found)}, and has stray {sorted(found - expected)}")


def build(clone, work):
    tracked = set(run("git", "ls-files", cwd=clone, capture_output=True, text=True).stdout.splitlines())
    install(builder := environment(sys.executable, work / "builder"), "build")
    run(builder, "-m", "build", "--outdir", work / "dist", clone)
    [sdist], [wheel] = (work / "dist").glob("*.tar.gz"), (work / "dist").glob("*.whl")
    with tarfile.open(sdist) as archive:
        found = {member.name.partition("/")[2] for member in archive if member.isfile()}
    require_same(sdist, found, {name for name in tracked if not name.startswith(".")} | {"PKG-INFO"})
    with zipfile.ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if ".dist-info/" not in name and not name.endswith("/")]
    found = {re.sub(r"_native\.[\w-]+\.so$", "_native.so", name) for name in names}
    sources = {name.removeprefix("src/") for name in tracked if name.startswith("src/")}
    require_same(wheel, found, sources | {"stepscope/_native.so"})
    return wheel


def passes(python, clone, tests):
    """The clone's `src` is not on the path, so it is the installed package that is tested."""
    has_torch = subprocess.run([python, "-c", "import torch"], capture_output=True).returncode == 0
    tests = tests or [
        path.relative_to(clone)
        for path in sorted(clone.glob("tests/*/test_*.py"))
        if has_torch or not _NEEDS_TORCH.search(path.read_text(encoding="utf-8"))
    ]
    variables = os.environ | {"PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}"}
    run(python, "tests/web_support.py", cwd=clone)
    return subprocess.run([python, "-m", "pytest", "--quiet", *tests], cwd=clone, env=variables).returncode == 0


def require_usable(python, clone, source, extras, *constraints):
    """The extras are added to an installed stepscope, as its errors advise."""
    trace = clone / "examples/demo.pt.trace.json.gz"
    install(python, source, *constraints)
    use_without_extras(python, trace)
    install(python, f"stepscope[{','.join(extras)}]", *constraints)
    use_with_extras(python, trace)


def check(work, options):
    clone, floors = work / "stepscope", work / "floors.txt"
    run("git", "clone", "--quiet", ROOT, clone)
    project = tomllib.loads((clone / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = project["optional-dependencies"]
    floors.write_text("\n".join(map(oldest, chain(project["dependencies"], *extras.values()))), encoding="utf-8")
    base, *flags = [options.torch, "--system-site-packages"] if options.torch else [sys.executable]
    pythons = [environment(base, work / "oldest", *flags), environment(options.newest, work / "newest")]
    require_usable(pythons[0], clone, build(clone, work), extras, "--constraint", floors)
    require_usable(pythons[1], clone, f"git+{clone.as_uri()}", extras)
    install(pythons[1], "pytest")  # which `stepscope.testing` imports
    run(pythons[1], "tests/public_surface.py", cwd=clone)
    if run("git", "diff", cwd=clone, capture_output=True).stdout:
        raise SystemExit("the release has public names that are not pinned: run python tests/public_surface.py")
    if options.quick:
        return
    if options.torch:  # its own torchrun would start ranks outside our environment
        (launcher := pythons[0].with_name("torchrun")).write_text(f"#!{pythons[0]}\n{_TORCHRUN}", encoding="utf-8")
        launcher.chmod(0o755)
    install(pythons[0], "--requirement", floors, *TEST_TOOLS)
    install(pythons[1], f"stepscope[{','.join(extras)}]", *TEST_TOOLS)
    if failed := [python.parents[1].name for python in pythons if not passes(python, clone, options.tests)]:
        raise SystemExit(f"tests failed with the {' and the '.join(failed)} versions")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--newest", metavar="PYTHON", default=sys.executable, help="the newest Python that you have")
    parser.add_argument("--keep", metavar="DIR", type=Path, help="work in this new folder, and leave it there")
    parser.add_argument("--torch", metavar="PYTHON", help="a Python 3.11 that has the oldest torch, to test recording")
    parser.add_argument("--quick", action="store_true", help="install and use it, but run no tests")
    parser.add_argument("tests", nargs="*", help="test files (default: all; those that need torch, where there is one)")
    options = parser.parse_args()
    if sys.version_info[:2] != (3, 11):
        parser.error("run this with Python 3.11, the oldest that we support")
    with tempfile.TemporaryDirectory() as temporary:
        check((options.keep or Path(temporary)).resolve(), options)
    print("The release check passed.")
