"""The layers are import-linter's to check. This looks within them."""

import graphlib

import grimp


def test_no_modules_import_each_other_even_lazily_or_for_types():
    graph = grimp.build_graph("stepscope", cache_dir=None)
    # The package itself only names the public API, for type checkers.
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules - {"stepscope"}}
    graphlib.TopologicalSorter(imports).prepare()  # its CycleError lists the cycle
