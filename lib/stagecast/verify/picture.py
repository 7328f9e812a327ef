"""What a task draws of a frame, as data. The report turns it into SVG."""

from pydantic import BaseModel

GREY, BLUE, ORANGE, RED, GREEN = "#7d8a99", "#3f9bff", "#ffb347", "#ff2d2d", "#5fd37a"
CLASS_COLOURS = (BLUE, ORANGE, "#f48fe0", "#b9a2ff", "#fff176", GREEN, "#8d7b68", "#4dd9e0", "#e8e8e8", "#a5b800")


class Stroke(BaseModel):
    """Lines of one colour in a `Picture`. Give the fields by keyword.

    Args:
        path: SVG path data in the picture's coordinates, such as `M0 0L10 5`.
        colour: A CSS colour.
        width: The line's width in pixels, however the picture is scaled.
        name: Its entry in the legend, if it is to have one.

    Raises:
        pydantic.ValidationError: A field is missing or has the wrong type.
    """

    path: str
    colour: str
    width: float = 1
    name: str = ""


class Text(BaseModel):
    words: str
    left: float
    top: float
    colour: str


class Picture(BaseModel):
    """A drawing of one frame, with x to the right and y down. Give the fields by keyword.

    Args:
        width, height: The size of the rectangle that is shown.
        left, top: The coordinates of its upper left corner.
        strokes: Drawn in order, over the background.
        texts: Words at given places.
        background: A JPEG file in base 64, which fills the rectangle.
        caption: Shown with the picture.
        frame: The frame's name. The comparison fills it in.

    Raises:
        pydantic.ValidationError: A field is missing or has the wrong type.
    """

    caption: str = ""
    frame: str = ""
    left: int = 0
    top: int = 0
    width: int
    height: int
    strokes: list[Stroke] = []
    texts: list[Text] = []
    background: str = ""


def class_colour(label: int) -> str:
    return CLASS_COLOURS[label % len(CLASS_COLOURS)]
