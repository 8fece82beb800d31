"""Finding a frame's function, and one call within it, in a file's syntax tree."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass

from stepscope.knowledge.python_frames import Frame

_ANONYMOUS: dict[type[ast.AST], str] = {
    ast.Lambda: "<lambda>",
    ast.ListComp: "<listcomp>",
    ast.SetComp: "<setcomp>",
    ast.DictComp: "<dictcomp>",
    ast.GeneratorExp: "<genexpr>",
}
_NAMED = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_PLAIN_ITERABLES = ("range", "items", "keys", "values", "parameters", "named_parameters", "modules")
_LOADER_WORDS = re.compile(r"loader|batches|(^|_)dl($|_)", re.I)

Span = tuple[int, int, int]  # a line, and the first and last column in characters


@dataclass(frozen=True)
class Clue:
    """What a trace says about the call that a frame was making."""

    calls: tuple[str, ...] = ()  # names of a function or a method
    casts: tuple[str, ...] = ()  # names of a function alone
    label: str | None = None  # the text of its first argument
    iterates: bool = False


def scope_of(tree: ast.Module, frame: Frame) -> ast.AST | None:
    """The innermost function of the frame's name around the frame's line."""
    if frame.function == "<module>":
        at_line = [node for node in tree.body if _covers(node, frame.line)]
        # A module that was entered during the recording has the line 0 or 1.
        return tree if frame.line <= 1 or any(not isinstance(node, _NAMED) for node in at_line) else None
    scopes = [node for node in ast.walk(tree) if _name_of(node) == frame.function and _covers(node, frame.line)]
    return scopes[-1] if scopes else None


def candidates(scope: ast.AST, clue: Clue) -> list[ast.expr]:
    """The expressions of this scope that fit the clue."""
    nodes = list(_own_nodes(scope))
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    if labelled := [call for call in calls if clue.label is not None and _first_text(call) == clue.label]:
        return list(labelled)
    found: list[ast.expr] = [
        call
        for call in calls
        if _called(call) in clue.calls or (isinstance(call.func, ast.Name) and call.func.id in clue.casts)
    ]
    if clue.iterates:
        loops = [node.iter for node in nodes if isinstance(node, ast.For | ast.comprehension)]
        found += [iterable for iterable in loops if not _is_plain(iterable)]
        return [each for each in found if _names_a_loader(each)] or found
    return found


def on_line(nodes: list[ast.expr], line: int) -> list[ast.expr]:
    return [node for node in nodes if _covers(node, line)]


def span_of(node: ast.expr, lines: list[str]) -> Span:
    """As much of the expression as is on one line: for a chain of methods, the line that names the last."""
    line, first = node.lineno, node.col_offset
    if isinstance(node, ast.Call) and isinstance(method := node.func, ast.Attribute) and method.end_lineno != line:
        line, first = method.end_lineno or line, max((method.end_col_offset or 0) - len(method.attr.encode()), 0)
    text = lines[line - 1].rstrip().encode()  # the tree counts bytes
    last = node.end_col_offset if node.end_lineno == line else None
    return line, len(text[:first].decode(errors="ignore")), len(text[:last].decode(errors="ignore"))


def name_span(scope: ast.AST, lines: list[str]) -> Span | None:
    """A function's name, or the whole of one that has none. A module has neither."""
    if isinstance(scope, _NAMED):
        name = re.search(r"(?:def|class)\s+(\w+)", lines[scope.lineno - 1])
        return (scope.lineno, *name.span(1)) if name else line_span(scope.lineno, lines)
    return span_of(scope, lines) if isinstance(scope, ast.expr) else None


def line_span(line: int, lines: list[str]) -> Span:
    text = lines[line - 1].rstrip()
    return line, len(text) - len(text.lstrip()), len(text)


def _name_of(node: ast.AST) -> str | None:
    return node.name if isinstance(node, _NAMED) else _ANONYMOUS.get(type(node))


def _covers(node: ast.AST, line: int) -> bool:
    if not isinstance(node, ast.stmt | ast.expr):
        return False
    first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
    return first <= line <= (node.end_lineno or first)


def _own_nodes(scope: ast.AST) -> Iterator[ast.AST]:
    """Inner functions have frames of their own. Comprehensions stay, since from Python 3.12 they have none."""
    pending: list[ast.AST] = list(scope.body if isinstance(scope, _NAMED) else ast.iter_child_nodes(scope))
    while pending:
        node = pending.pop()
        if not isinstance(node, (*_NAMED, ast.Lambda)):
            yield node
            pending.extend(ast.iter_child_nodes(node))


def _called(call: ast.Call) -> str | None:
    return call.func.attr if isinstance(call.func, ast.Attribute) else getattr(call.func, "id", None)


def _first_text(call: ast.Call) -> object:
    return call.args[0].value if call.args and isinstance(call.args[0], ast.Constant) else None


def _is_plain(iterable: ast.expr) -> bool:
    return isinstance(iterable, ast.List | ast.Tuple | ast.Constant) or (
        isinstance(iterable, ast.Call) and _called(iterable) in _PLAIN_ITERABLES
    )


def _names_a_loader(node: ast.expr) -> bool:
    return any(_LOADER_WORDS.search(getattr(each, "id", None) or getattr(each, "attr", "")) for each in ast.walk(node))
