"""Box labels in COCO's JSON."""

import json
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import BaseModel, Field, FiniteFloat, StringConstraints, ValidationError

from stagecast.errors import DataError

IMAGE_SIZE = "image_size"  # beside boxes that are in an image's pixels: its width and height
Extent = Annotated[FiniteFloat, Field(ge=0)]


class _Image(BaseModel):
    id: int | str
    file_name: str
    width: int | None = None
    height: int | None = None


class _Annotation(BaseModel):
    image_id: int | str
    category_id: int
    bbox: tuple[FiniteFloat, FiniteFloat, Extent, Extent]
    iscrowd: bool = False


class _Category(BaseModel):
    id: Annotated[int, Field(ge=0, lt=100_000)]
    name: Annotated[str, StringConstraints(strip_whitespace=True)]


class _Content(BaseModel):
    images: Annotated[list[_Image], Field(min_length=1)]
    annotations: list[_Annotation]
    categories: list[_Category]


class CocoLabels:
    """A class's number is its category's id, as in the networks that were trained on COCO. Crowds are left out."""

    def __init__(self, path: Path) -> None:
        content = _read(path)
        self._path = path
        self._images = content.images
        self.file_names = [image.file_name.replace("\\", "/") for image in content.images]
        names = {category.id: category.name for category in content.categories}
        self.label_names = [names.get(number, "") for number in range(max(names, default=-1) + 1)]
        self._by_image: dict[str, list[_Annotation]] = {str(image.id): [] for image in content.images}
        if len(self._by_image) < len(content.images) or len(names) < len(content.categories):
            raise DataError(f"{path}: two images, or two categories, have the same id. Give each its own.")
        for place, each in enumerate(content.annotations):
            if str(each.image_id) not in self._by_image or each.category_id not in names:
                raise DataError(
                    f"{path}: annotations.{place} names the image {each.image_id} and the category "
                    f"{each.category_id}, which are not both listed. Add the missing one, or remove the annotation."
                )
            if not each.iscrowd:
                self._by_image[str(each.image_id)].append(each)

    def boxes(self, index: int, size: tuple[int, int]) -> dict[str, Any]:
        image = self._images[index]
        if image.width and image.height and (image.width, image.height) != size:
            raise DataError(
                f"{self._path} has {image.file_name} at {image.width} x {image.height}, but upright it is "
                f"{size[0]} x {size[1]}. It was resized, or labelled without its EXIF rotation. Use the labelled file."
            )
        annotations = self._by_image[str(image.id)]
        corners, extents = torch.tensor([each.bbox for each in annotations]).reshape(-1, 4).chunk(2, dim=1)
        return {
            "boxes": torch.cat([corners, corners + extents], dim=1),
            "classes": torch.tensor([each.category_id for each in annotations], dtype=torch.int64),
            IMAGE_SIZE: torch.tensor(size),
        }


def _read(path: Path) -> _Content:
    try:
        return _Content.model_validate(json.loads(path.read_bytes()))
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"])) or "its top level"
        raise DataError(f"{path} is not in COCO's format for boxes: {place}: {problem['msg']}.") from None
    except OSError as error:
        raise DataError(f"data.annotations: {path}: {error.strerror}.") from None
    except ValueError as error:
        raise DataError(f"{path} is not valid JSON: {error}.") from None
