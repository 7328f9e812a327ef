"""What a task draws of a frame, as data. The report turns it into SVG."""

from pydantic import BaseModel

GREY, BLUE, ORANGE, RED, GREEN = "#7d8a99", "#3f9bff", "#ffb347", "#ff2d2d", "#5fd37a"
CLASS_COLOURS = (BLUE, ORANGE, "#f48fe0", "#b9a2ff", "#fff176", GREEN, "#8d7b68", "#4dd9e0", "#e8e8e8", "#a5b800")


class Stroke(BaseModel):
    path: str  # SVG path data
    colour: str
    width: float = 1
    name: str = ""  # in the legend


class Text(BaseModel):
    words: str
    left: float
    top: float
    colour: str


class Picture(BaseModel):
    """Strokes in a rectangle, with x to the right and y down."""

    caption: str = ""
    frame: str = ""  # its name, which the comparison fills in
    left: int = 0
    top: int = 0
    width: int
    height: int
    strokes: list[Stroke] = []
    texts: list[Text] = []
    background: str = ""  # a JPEG file in base 64, which fills the rectangle


def class_colour(label: int) -> str:
    return CLASS_COLOURS[label % len(CLASS_COLOURS)]
