"""A budget's verdicts as JUnit XML: a suite for each recording, and a case for each limit."""

import re
from collections import Counter
from itertools import groupby
from typing import Any
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from stepscope.model.answer import Answer
from stepscope.model.display import printable


def of_limits(answer: Answer, budget_path: str) -> bytes:
    root = _element(None, "testsuites", name="stepscope")
    for (run, span), rows in groupby(answer["limits"].rows(), lambda row: (row["run"], row["span"])):
        name, seen = f"{run} span {span}", Counter[str]()
        suite = _element(root, "testsuite", name=name)
        for row in rows:
            # Servers follow a case by its name, and merge those that share one.
            seen[row["limit"]] += 1
            title = row["limit"] + (f" #{seen[row['limit']]}" if seen[row["limit"]] > 1 else "")
            case = _element(suite, "testcase", classname=name, name=title, file=budget_path, line=row["line"])
            figures = None if row["measured"] is None else f"{row['measured']} ({row['allowed']})"
            message = "; ".join(filter(None, (figures, row["worker"], row["detail"])))
            if row["status"] == "passed":
                _element(case, "system-out", message)
                if row["warning"]:
                    _element(case, "system-err", row["warning"])
            else:
                _element(case, "failure", message, type=row["status"], message=message)
    return _document(root)


def of_error(message: str, budget_path: str) -> bytes:
    root = _element(None, "testsuites", name="stepscope")
    case = _element(_element(root, "testsuite", name="stepscope"), "testcase", classname="stepscope", name=budget_path)
    _element(case, "error", message, type="error", message=message.partition("\n")[0])
    return _document(root)


def _element(parent: Element | None, tag: str, text: str | None = None, **attributes: Any) -> Element:
    attributes = {key: _legal(str(value)) for key, value in attributes.items()}
    element = Element(tag, attributes) if parent is None else SubElement(parent, tag, attributes)
    element.text = text and _legal(text, keep="\n")
    return element


def _legal(text: str, keep: str = "") -> str:
    """Makes text legal in XML, which cannot hold most control characters, lone surrogates, U+FFFE or U+FFFF."""
    return re.sub("[\ufffe\uffff]", "\ufffd", printable(text, keep))


def _document(root: Element) -> bytes:
    for group in (root, *root):
        for key, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error")):
            group.set(key, str(len(group.findall(f".//{tag}"))))
    indent(root)
    text: bytes = tostring(root, "utf-8", xml_declaration=True)
    return text + b"\n"
