"""The PTv3 network, its plain forward pass, its loss and its stages."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from stagecast import StageContext, TorchStage
from stagecast.errors import ConfigError, choices
from stagecast.lidar.grid import POINT_FEATURES, AlignedGrid, VoxelGrid, checked_points
from stagecast.lidar.levels import Scheme, Serialized
from stagecast.lidar.replayed_serialization import ReplayedSerializer
from stagecast.lidar.serialization import serialize
from stagecast.model.stages import Stage
from stagecast.models.ptv3.graphs import FEATURES, OUTPUTS, declare_graphs, table_name
from stagecast.models.ptv3.network import PLAIN, Encoder, SegmentationHead

UNLABELLED = -1
GRIDS: dict[str, Callable[..., VoxelGrid]] = {
    "range": VoxelGrid,
    "aligned": AlignedGrid,
    "frame": partial(AlignedGrid, from_frame=True),
}
# nuScenes-lidarseg's.
CLASSES = (
    *("barrier", "bicycle", "bus", "car", "construction_vehicle", "motorcycle", "pedestrian", "traffic_cone"),
    *("trailer", "truck", "driveable_surface", "other_flat", "sidewalk", "terrain", "manmade", "vegetation"),
)


class PTv3(nn.Module):
    """Point Transformer V3, which labels each point of a cloud. The defaults are the nuScenes model.

    docs/ptv3.md lists the arguments that other frameworks' weights need.

    Args:
        classes: Their names, in the order of the labels.
        point_range: The minima of x, y and z in metres, then the maxima. A point outside it gets the label -1.
        voxel_size: The side of the finest voxels, in metres. Each further level doubles it.
        feature_scales: The factors of a point's first columns, which are its features.
        encoder_channels, encoder_depths: The width and the number of blocks of each level, the finest first.
        decoder_channels, decoder_depths: The same, without the coarsest level. A depth may be 0.
        head_size: The channels of one attention head.
        window: How many consecutive voxels along a curve attend to each other.
        stem_kernel: With 1 the first layer is a Linear layer, and with 3 or 5 a sparse convolution of that size.
        convolve_skip: Whether a decoder level's first convolution reads only what comes from the encoder, and not its
            sum with the coarser level.
        origin: Where voxels are counted from: the minimum of the range (`range`), or whole multiples of `voxel_size`
            from the sensor, starting at the range's minimum (`aligned`) or at each frame's lowest voxel (`frame`).
        curves: 2 for z-order, plain and with x and y swapped; 4 for Hilbert's curve in the same two ways as well.
        hilbert_margin: 0 or 1, the cells beyond the frame that Hilbert's curve must cover.
        probabilities: Whether the predictions have `probabilities` `[N, classes]` beside `labels` `[N]`.

    Raises:
        ConfigError: The levels' lists do not fit each other, a width is no multiple of `head_size`, the range does not
            make a grid, or an argument has none of the values above.
    """

    feature_scales: torch.Tensor

    def __init__(
        self,
        classes: Sequence[str] = CLASSES,
        point_range: Sequence[float] = (-51.2, -51.2, -5.0, 51.2, 51.2, 3.0),
        voxel_size: float = 0.05,
        feature_scales: Sequence[float] = (1.0, 1.0, 1.0, 1 / 255),
        encoder_channels: Sequence[int] = (32, 64, 128, 256, 512),
        encoder_depths: Sequence[int] = (2, 2, 2, 6, 2),
        decoder_channels: Sequence[int] = (64, 64, 128, 256),
        decoder_depths: Sequence[int] = (2, 2, 2, 2),
        head_size: int = 16,
        window: int = 1024,
        stem_kernel: int = 1,
        convolve_skip: bool = False,
        origin: str = "range",
        curves: int = 2,
        hilbert_margin: int = 0,
        probabilities: bool = True,
    ) -> None:
        super().__init__()
        if not len(encoder_channels) == len(encoder_depths) == len(decoder_channels) + 1 == len(decoder_depths) + 1:
            raise ConfigError("PTv3: give channels and a depth for each level, and for the decoder one level fewer.")
        if origin not in GRIDS:
            raise ConfigError(f"PTv3 has no origin '{origin}'. {choices(origin, GRIDS)}")
        limited = {
            "stem_kernel": (stem_kernel, (1, 3, 5)),
            "curves": (curves, (2, 4)),
            "hilbert_margin": (hilbert_margin, (0, 1)),
        }
        for name, (value, valid) in limited.items():
            if value not in valid:
                raise ConfigError(f"PTv3: {name} is {value}; it must be {' or '.join(map(str, valid))}.")
        self.classes = tuple(classes)
        self.window = window
        self.predictions = ("labels", "probabilities") if probabilities else ("labels",)
        self.scheme = Scheme(len(encoder_depths), window, curves, hilbert_margin, stem_kernel)
        self.grid = GRIDS[origin](tuple(point_range), (voxel_size,) * 3)
        self.register_buffer("feature_scales", torch.tensor(feature_scales, dtype=torch.float32), persistent=False)
        self.encoder = Encoder(len(feature_scales), encoder_channels, encoder_depths, head_size, self.scheme)
        self.seg3d_head = SegmentationHead(
            encoder_channels, decoder_channels, decoder_depths, head_size, len(classes), curves, convolve_skip
        )

    def serialize(self, points: torch.Tensor) -> tuple[torch.Tensor, Serialized]:
        """The voxels' features, and the tables."""
        cloud = serialize(checked_points(points, POINT_FEATURES), self.grid, self.scheme, eager=True)
        return self._features(cloud), cloud

    def logits(self, points: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Each voxel's logits, and each point's voxel."""
        features, cloud = self.serialize(points)
        return self.seg3d_head(self.encoder(features, cloud.levels), cloud.levels), cloud.point_voxels

    def forward(self, points: torch.Tensor) -> dict[str, torch.Tensor]:
        logits, point_voxels = self.logits(points)
        return self.assemble_predictions(per_point(*PLAIN.classify(logits), point_voxels))

    def loss(self, samples: Sequence[Mapping[str, Any]]) -> torch.Tensor:
        """Cross entropy, and a soft IoU so that rare classes count."""
        logits, labels = [], []
        for sample in samples:
            of_voxels, point_voxels = self.logits(sample["points"])
            truth = sample["labels"].to(point_voxels.device)
            counted = (point_voxels >= 0) & (truth >= 0)
            logits.append(of_voxels[point_voxels[counted]])
            labels.append(truth[counted].long())
        scores = torch.cat(logits)
        wanted = functional.one_hot(torch.cat(labels), len(self.classes)).float()
        shares = scores.softmax(dim=1)
        both = (shares * wanted).sum(dim=0)
        overlap = (both + 1) / (shares.sum(dim=0) + wanted.sum(dim=0) - both + 1)
        return functional.cross_entropy(scores, wanted) + (1 - overlap).mean()

    def build_stages(self) -> list[Stage]:
        graphs = declare_graphs(self.encoder, self.seg3d_head, self.window)
        serializing = partial(self._serialize, ReplayedSerializer(self.grid, self.scheme))
        return [TorchStage("serialize_points", serializing), *graphs, TorchStage("label_points", self._label)]

    def assemble_predictions(self, fields: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {name: fields[name] for name in self.predictions}

    def warm_up_samples(self, sample: Mapping[str, torch.Tensor]) -> Iterator[Mapping[str, torch.Tensor]]:
        """The sample, a larger frame and ever smaller ones. Levels of one window use other kernels."""
        points = sample["points"]
        yield sample
        yield {"points": torch.cat([points, points[::2] + self.grid.voxel_size[0]])}
        for halvings in range(1, len(points).bit_length()):
            yield {"points": points[: len(points) >> halvings]}

    def objection_to(self, sample: Mapping[str, torch.Tensor]) -> str | None:
        return self.grid.objection_to(checked_points(sample["points"], POINT_FEATURES))

    def _features(self, cloud: Serialized) -> torch.Tensor:
        return cloud.first_points[:, : len(self.feature_scales)] * self.feature_scales

    def _serialize(self, serializer: ReplayedSerializer, context: StageContext) -> dict[str, torch.Tensor]:
        cloud = serializer(checked_points(context["points"], POINT_FEATURES))
        return named_tables(self._features(cloud), cloud)

    def _label(self, context: StageContext) -> dict[str, torch.Tensor]:
        labels, shares, point_voxels = (context[name] for name in (*OUTPUTS, "point_voxels"))
        if not shares.is_cuda or not len(point_voxels):
            return per_point(labels, shares, point_voxels)

        from stagecast.lidar.gather_kernel import gather_rows

        return {"labels": _point_labels(labels, point_voxels), "probabilities": gather_rows(shares, point_voxels)}


def named_tables(features: torch.Tensor, cloud: Serialized) -> dict[str, torch.Tensor]:
    tables = {
        table_name(field, number): table
        for number, level in enumerate(cloud.levels)
        for field, table in level._asdict().items()
        if table is not None
    }
    return {FEATURES: features, "point_voxels": cloud.point_voxels, **tables}


def _point_labels(labels: torch.Tensor, point_voxels: torch.Tensor) -> torch.Tensor:
    return functional.pad(labels, (0, 1), value=UNLABELLED)[point_voxels]


def per_point(labels: torch.Tensor, shares: torch.Tensor, point_voxels: torch.Tensor) -> dict[str, torch.Tensor]:
    """From voxels to points. A point outside the grid has the voxel -1, and so reads the padded last row."""
    return {
        "labels": _point_labels(labels, point_voxels),
        "probabilities": functional.pad(shares, (0, 0, 0, 1))[point_voxels],
    }
