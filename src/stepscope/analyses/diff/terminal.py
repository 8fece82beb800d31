"""The layout of `diff`."""

from stepscope.analyses.diff.story import story_of
from stepscope.model.answer import Answer
from stepscope.model.message import say
from stepscope.render.screen import Screen

_TOP = 5
_STYLES = {"bad": "bold red", "good": "bold green", "warning": "bold yellow", "": "bold"}


def draw(screen: Screen, answer: Answer, top: int | None) -> None:
    story = story_of(answer, top or _TOP)

    def label(text: str = "") -> tuple[str, str]:
        return screen.padded(text, 8), "bold cyan"

    screen.paragraph(label(say("Before")), story.sides[0])
    screen.paragraph(label(say("After")), story.sides[1])
    screen.paragraph(label(), (story.comparability, "" if answer["change"].columns["comparable"][0] else "bold yellow"))
    for difference in story.differences:
        screen.paragraph(" " * 8 + "- ", difference)
    screen.paragraph(label(say("Step")), (story.step, _STYLES[story.tone]))
    screen.paragraph(label(), story.certainty)
    if story.cause:
        screen.paragraph(label(), story.cause)
    if story.gate:
        screen.paragraph(label(say("Gate")), (story.gate, _STYLES[story.gate_tone]))
    for grid in story.grids:
        screen.line()
        screen.grid([grid.headings, *grid.rows], [index > 0 for index in range(len(grid.headings))])
    screen.notes(answer.notes)
