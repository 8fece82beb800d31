"""One HTML file that needs nothing else."""

import base64
import hashlib
import os
from collections.abc import Sequence

from markupsafe import Markup

from stepscope import __version__
from stepscope.render.page.context import ASSETS, PageContext

Section = tuple[str, str, Markup]  # its name, its title and its body
Chapter = tuple[str, Sequence[Section]]


def draw_report(chapters: Sequence[Chapter], notes: Sequence[str], language: str) -> str:
    style, script = _joined("theme.css", "page.css"), _joined("theme.js", "tips.js", "report.js")
    policy = f"default-src 'none'; style-src '{_hash(style)}'; script-src '{_hash(script)}'; img-src data:; "
    return (
        PageContext(language)
        .render(
            "report.html",
            title=chapters[0][0],
            chapters=chapters,
            notes=notes,
            version=__version__,
            style=style,
            script=script,
            policy=Markup(policy + "base-uri 'none'; form-action 'none'"),
        )
        .lstrip()
    )


def _joined(*names: str) -> Markup:
    texts = []
    for name in names:
        with open(os.path.join(ASSETS, name), encoding="utf-8") as file:
            texts.append(file.read())
    return Markup("\n".join(texts))


def _hash(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
