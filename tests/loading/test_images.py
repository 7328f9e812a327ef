import json
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageOps
from pycocotools.coco import COCO
from sklearn.datasets import load_sample_image

from stagecast.errors import DataError
from stagecast.model.config import Data, Source
from stagecast.model.image_folder import ImageFrames
from stagecast.model.images import as_batch, resized_size
from stagecast.model.samples import open_source
from stagecast.report.templating import render
from stagecast.verify.task import Task
from stagecast.verify.tasks.detection2d import Detection2D

PHOTO = np.ascontiguousarray(load_sample_image("china.jpg")[:384:4, ::5])  # 128 x 96
LABELLED = {
    "images": [
        {"id": 7, "file_name": "day\\é.png", "width": 128, "height": 96},
        {"id": 3, "file_name": "nothing.png", "width": 128, "height": 96},
    ],
    "annotations": [
        {"id": 1, "image_id": 7, "category_id": 9, "bbox": [32, 24, 64, 48], "iscrowd": 0},
        {"id": 2, "image_id": 7, "category_id": 1, "bbox": [1.5, 2, 3, 4], "iscrowd": 0},
        {"id": 3, "image_id": 7, "category_id": 1, "bbox": [0, 0, 99, 9], "iscrowd": 1},
    ],
    "categories": [{"id": 9, "name": "boat "}, {"id": 1, "name": "person"}],
}


def save(name, pixels=PHOTO, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(name, **options)


def photos(classes=(), **source):
    return open_source(Source(format="images", path="photos", **source), Path(), classes)


@pytest.fixture
def labelled(project):
    save("photos/day/é.png")
    save("photos/nothing.png")
    project.write("coco.json", "\ufeff" + json.dumps(LABELLED))


def test_every_way_to_store_a_photo_gives_its_pixels(project):
    grey, bgr = PHOTO[..., 1], PHOTO[..., ::-1]
    alpha = np.where(np.arange(128) < 9, 0, 255).astype(np.uint8)[None].repeat(96, axis=0)
    cases = {
        "colour": (bgr, PHOTO),
        "grey": (grey, np.dstack([grey] * 3)),
        "colour 16": (bgr.astype(np.uint16) * 257, PHOTO),
        "grey 16": (grey.astype(np.uint16) * 257, np.dstack([grey] * 3)),
        "alpha": (np.dstack([bgr, alpha]), np.where(alpha[..., None], PHOTO, 255)),
    }
    for name, (stored, expected) in cases.items():
        cv2.imwrite(f"{name}.PNG", stored)
        np.testing.assert_array_equal(ImageFrames(Path(f"{name}.PNG"))[0]["image"], expected, name)
    Image.fromarray(PHOTO).convert("CMYK").save("print.jpg", quality=100)
    assert np.abs(np.int32(ImageFrames(Path("print.jpg"))[0]["image"]) - PHOTO).mean() < 1


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_turned_upright_as_opencv_turns_it(project, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    save("photos/phone.JPG", exif=exif)
    expected = torch.tensor(cv2.imread("photos/phone.JPG", cv2.IMREAD_COLOR_RGB)).permute(2, 0, 1)[None] / 255
    torch.testing.assert_close(photos()[0]["image"], expected, atol=1.1 / 255, rtol=0)


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
def test_a_photo_that_is_cut_anywhere_names_its_file(project, name):
    save(file := Path("photos", name))
    whole = file.read_bytes()
    for length in (0, *np.random.default_rng(0).integers(1, len(whole) - 40, 20)):
        file.write_bytes(whole[:length])
        with pytest.raises(DataError, match=f"{file} (is damaged|cannot be decoded)"):
            photos()[0]


def test_folders_are_classes_by_their_names(project):
    for name in ("dog/1.png", "dog/more/2.jpeg", "Cat/1.png", ".thumbnails/1.png", "__MACOSX/dog/._1.png"):
        save(f"photos/{name}")
    project.write("photos/bird/Thumbs.db", "")
    assert [frame["labels"] for frame in photos()] == [0, 2, 2]
    assert [int(frame["labels"]) for frame in photos(classes=["dog", "cat"])] == [1, 0, 0]
    assert "labels" not in photos(args={"class_folders": False})[0]
    save("photos/loose.png")
    assert [list(frame) for frame in photos()] == [["image"]] * 4


def test_a_transformers_models_class_names_are_shown_and_are_matched_if_they_cover_the_folders(project):
    def task_of(id2label, **attributes):
        return Task(SimpleNamespace(config=SimpleNamespace(id2label=id2label), **attributes))

    def labels(id2label):
        return [int(frame["labels"]) for frame in photos(classes=task_of(id2label).classes)]

    assert task_of({0: "dog", 2: "cat"}).class_name(2) == "cat"
    assert task_of({0: "dog"}, classes=["hound"]).class_name(0) == "hound"
    assert task_of({0: "LABEL_0", 1: "LABEL_1"}).class_name(1) == 1
    save("photos/cat/1.png")
    save("photos/dog/1.png")
    assert labels({0: "Dog", 1: "cat"}) == [1, 0]
    assert labels({0: "cat, true cat", 1: "dog"}) == [0, 1]


def test_coco_boxes_are_those_of_pycocotools(labelled):
    Path("plain.json").write_text(json.dumps(LABELLED))
    theirs, frames = COCO("plain.json"), photos(annotations="coco.json")
    for image, frame in zip(theirs.imgs, frames, strict=True):
        expected = theirs.loadAnns(theirs.getAnnIds(image, iscrowd=False))
        boxes = frame["labels"]["boxes"]
        assert torch.cat([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], 1).tolist() == [each["bbox"] for each in expected]
        assert frame["labels"]["classes"].tolist() == [each["category_id"] for each in expected]
    matched = photos(["Boat"], annotations="coco.json")
    assert (matched[0]["labels"]["classes"].tolist(), matched.left_out) == ([0], ["person"])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"width": 128, "height": 96', '"width": 96, "height": 128', "coco.json has .* without its EXIF rotation"),
        ("[32, 24, 64, 48]", "[32, 24, -64, 48]", "coco.json .*annotations.0.bbox.2"),
        ('"image_id": 7', '"image_id": 8', "coco.json: annotations.0 names the image 8"),
        ('"id": 3, "file', '"id": 7, "file', "coco.json: two images"),
        ("nothing.png", "absent.png", "absent.png does not exist"),
        ("}]}", "}", "coco.json is not valid JSON"),
    ],
)
def test_bad_annotations_name_the_place(labelled, old, new, message):
    Path("coco.json").write_text(json.dumps(LABELLED).replace(old, new))
    with pytest.raises(DataError, match=message):
        list(photos(annotations="coco.json"))


def halved(image, side=64):
    return torch.tensor(np.array(image.resize((side, 48)))).permute(2, 0, 1) / 50 - 2


def cropped(picture):
    return picture.crop((12, 0, 116, 96))


def cropped_with_labels(image, labels):
    moved = labels and {"boxes": labels["boxes"] - torch.tensor([12, 0, 12, 0]), "classes": labels["classes"]}
    return {"pixels": cropped(image), "labels": moved}


class Halve(torch.nn.Module):
    def forward(self, image):
        return halved(image)


def maker():
    return halved


@pytest.mark.parametrize(
    ("transform", "width"),
    [("halved", 64), ({"target": "halved", "args": {"side": 32}}, 32), ("Halve", 64), ("maker", 64)],
)
def test_a_transform_is_any_callable_and_boxes_follow_its_resizing(labelled, transform, width):
    transform = transform if isinstance(transform, dict) else {"target": transform}
    frame = photos(annotations="coco.json", transform=transform | {"target": f"{__name__}:{transform['target']}"})[0]
    assert frame["image"].shape == (1, 3, 48, width)
    assert frame["labels"]["boxes"][0].tolist() == [width / 4, 12, width * 3 / 4, 36]


def test_a_transform_that_crops_must_move_the_boxes_itself(labelled):
    with pytest.raises(DataError, match=r"é\.png: data\.transform does more than resize"):
        photos(annotations="coco.json", transform=f"{__name__}:cropped")[0]
    frame = photos(annotations="coco.json", transform=f"{__name__}:cropped_with_labels")[0]
    assert (frame["pixels"].shape, frame["labels"]["boxes"][0].tolist()) == ((1, 3, 96, 104), [20, 24, 84, 72])
    assert list(photos(transform=f"{__name__}:cropped_with_labels")[0]) == ["pixels"]
    with pytest.raises(DataError, match=r"é\.png: data\.transform failed on a frame of \(image\): TypeError"):
        photos(transform="os.path:basename")[0]


@pytest.mark.parametrize("name", ["china.jpg", "flower.jpg"])
def test_resizing_is_told_from_cropping_padding_and_mirroring(name):
    image = Image.fromarray(load_sample_image(name))
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]

    def size_seen(changed):
        return resized_size(image, {"x": ((as_batch([changed]) - mean) / deviation).flip(1)})

    for size in ((224, 224), (1066, 800), (160, 96)):
        for method in (Image.Resampling.NEAREST, Image.Resampling.BICUBIC):
            assert size_seen(image.resize(size, method)) == size
    for changed in (ImageOps.pad(image, (640, 480)), ImageOps.crop(image, 16), ImageOps.mirror(image)):
        assert size_seen(changed) is None


def test_detrs_processor_is_a_transform_and_its_boxes_are_scored_and_drawn(labelled):
    size = {"size": {"shortest_edge": 48, "longest_edge": 99}}
    frame = photos(annotations="coco.json", transform={"target": "transformers:DetrImageProcessorPil", "args": size})[0]
    assert frame["pixel_values"].shape == (1, 3, 48, 64)
    logits = 9.0 * torch.eye(11)[None, [9]]
    predictions, task = {"logits": logits, "pred_boxes": torch.full((1, 1, 4), 0.5)}, Detection2D()
    task.classes = [*"012345678", "<boat>"]
    (metric := task.metric(predictions, frame["labels"])).add(predictions, frame["labels"])
    assert metric.values() == {"mAP": 0.5, "AP 1": 0, "AP <boat>": 1}
    picture = task.draw(frame, predictions)
    assert picture.background == task.draw({"x": frame["pixel_values"]}, predictions).background  # and not the mask
    assert picture.strokes[0].path == "M16.0 12.0H48.0V36.0H16.0Z"
    assert "&lt;boat&gt; 100%</text>" in render("picture.svg", picture=picture)
    (picture,) = task.with_labels(picture, frame, frame["labels"])
    assert picture.strokes[-1].name == "labels"
    assert picture.strokes[0].path in picture.strokes[-1].path  # the boat was predicted exactly


def test_a_part_with_files_of_its_own_gets_the_transform_too():
    files = {"format": "images", "path": "a"}
    data = Data(**files, transform="own:prepare", evaluate=files, verify=files | {"transform": None})
    assert (data.evaluate.transform.target, data.verify.transform) == ("own:prepare", None)
    assert Data(transform="own:prepare", calibrate=files, verify=files).modules().count("own") == 2
    assert Data.model_validate(data.model_dump()) == data
