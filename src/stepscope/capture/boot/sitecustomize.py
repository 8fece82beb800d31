"""Python runs this at start-up in every process under `stepscope record`, which puts its folder on PYTHONPATH."""

import importlib.machinery
import importlib.util
import os
import sys


def _run_shadowed_sitecustomize() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [path for path in sys.path if os.path.abspath(path) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", sys.path)
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


_run_shadowed_sitecustomize()
if importlib.util.find_spec("stepscope"):
    from stepscope.capture.attach import attach

    attach()
else:
    print(f"stepscope: not installed for {sys.executable}, so that process is not recorded", file=sys.stderr)
