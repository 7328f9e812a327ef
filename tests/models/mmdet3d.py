"""mmdetection3d's two nuScenes detectors as functions of a state dict with its names, shapes and axis order.

They share no code with the models. Each asks for a weight by name and shape, and a missing one is drawn at
random, so one pass also makes the state dict.
"""

from collections import defaultdict

import numpy as np
import torch
from torch.nn import functional as f

TASKS, SQUARED_RADII = (1, 2, 2, 1, 2, 2), (4, 12, 10, 1, 0.85, 0.175)
BRANCHES = {"height": 1, "dim": 3, "rot": 2, "vel": 2}


class Weights(dict):
    def draw(self, name, *shape):
        fan_in = np.prod(shape[1:]) if len(shape) > 1 else 25
        return self.setdefault(name, torch.randn(shape) / fan_in**0.5)

    def norm(self, x, name, epsilon):
        """Its statistics are those of its input."""
        flat = x.transpose(0, 1).flatten(1)
        mean, variance = (
            self.setdefault(f"{name}.running_mean", flat.mean(1)),
            self.setdefault(f"{name}.running_var", flat.var(1)),
        )
        scale = self.setdefault(f"{name}.weight", 0.5 + torch.rand(len(flat)))
        shift = self.draw(f"{name}.bias", len(flat))
        return f.batch_norm(x, mean, variance, scale, shift, eps=epsilon)

    def conv(self, x, name, width, kernel, stride=1, bias=False):
        weight = self.draw(f"{name}.weight", width, x.shape[1], *[kernel] * (x.ndim - 2))
        convolve = f.conv2d if x.ndim == 4 else f.conv1d
        return convolve(x, weight, self.draw(f"{name}.bias", width) if bias else None, stride, int(kernel == 3))

    def linear(self, x, name, width):
        return f.linear(x, self.draw(f"{name}.weight", width, x.shape[-1]), self.draw(f"{name}.bias", width))

    def module(self, x, name, width, kernel):
        # Small weights give small variances, as weight decay does, and only then does epsilon matter.
        shape = (width, x.shape[1], *[kernel] * (x.ndim - 2))
        self.setdefault(f"{name}.conv.weight", 0.05 * torch.randn(shape) / np.prod(shape[1:]) ** 0.5)
        return self.norm(self.conv(x, f"{name}.conv", width, kernel), f"{name}.bn", 1e-5).relu()

    def branch(self, x, name, hidden, width, kernel):
        return self.conv(self.module(x, f"{name}.0", hidden, kernel), f"{name}.1", width, kernel, bias=True)


def grouped(points, low, size, shape, most):
    cells = defaultdict(list)
    for point in points.numpy():
        cell = np.floor((point[:3] - np.float32(low)) / np.float32(size)).astype(int)
        if ((cell >= 0) & (cell < shape)).all():
            cells[tuple(cell.tolist())].append(point)
    return {cell: torch.tensor(np.array(rows[:most])) for cell, rows in cells.items()}


def second(w, x, widths, depths, strides, out_width, scales):
    levels = []
    for level, (width, depth, stride, scale) in enumerate(zip(widths, depths, strides, scales, strict=True)):
        for layer in range(depth + 1):
            x = w.conv(x, f"pts_backbone.blocks.{level}.{3 * layer}", width, 3, 1 if layer else stride)
            x = w.norm(x, f"pts_backbone.blocks.{level}.{3 * layer + 1}", 1e-3).relu()
        name = f"pts_neck.deblocks.{level}"
        if scale > 1:
            y = f.conv_transpose2d(x, w.draw(f"{name}.0.weight", width, out_width, scale, scale), stride=scale)
        else:
            y = w.conv(x, f"{name}.0", out_width, round(1 / scale), round(1 / scale))
        levels.append(w.norm(y, f"{name}.1", 1e-3).relu())
    return torch.cat(levels, 1)


def as_predictions(rows):
    boxes, scores, labels = zip(*rows, strict=True)
    return {"boxes": torch.tensor(boxes), "scores": torch.tensor(scores), "labels": torch.tensor(labels)}


def box(x, y, maps):
    return [*map(float, (x, y, *maps["height"], *maps["dim"].exp(), torch.atan2(*maps["rot"]), *maps["vel"]))]


def centerpoint(w, points, reach):
    columns, rows = (round(2 * each / 0.2) for each in reach)
    pillars = grouped(points, (-reach[0], -reach[1], -5), (0.2, 0.2, 8), (columns, rows, 1), 20)
    features = torch.zeros(len(pillars), 20, 11)
    for number, ((x, y, _), own) in enumerate(pillars.items()):
        center = torch.tensor([0.2 * x + 0.1 - reach[0], 0.2 * y + 0.1 - reach[1], -1])
        features[number, : len(own)] = torch.cat([own, own[:, :3] - own[:, :3].mean(0), own[:, :3] - center], 1)
    hidden = features @ w.draw("pts_voxel_encoder.pfn_layers.0.linear.weight", 64, 11).t()
    encoded = w.norm(hidden.transpose(1, 2), "pts_voxel_encoder.pfn_layers.0.norm", 1e-3).relu().amax(2)
    canvas = torch.zeros(1, 64, rows, columns)
    for (x, y, _), row in zip(pillars, encoded, strict=True):
        canvas[0, :, y, x] = row
    shared = w.module(
        second(w, canvas, (64, 128, 256), (3, 5, 5), (2, 2, 2), 128, (0.5, 1, 2)), "pts_bbox_head.shared_conv", 64, 3
    )

    found = []
    for task, classes in enumerate(TASKS):
        widths = {"reg": 2, **BRANCHES, "heatmap": classes}
        maps = {
            name: w.branch(shared, f"pts_bbox_head.task_heads.{task}.{name}", 64, width, 3)[0]
            for name, width in widths.items()
        }
        heat = maps["heatmap"].sigmoid()
        kept = []
        for place in heat.flatten().argsort(descending=True)[:500].tolist():
            label, y, x = np.unravel_index(place, heat.shape)
            own = {name: values[:, y, x] for name, values in maps.items()}
            new = box((x + own["reg"][0]) * 0.8 - reach[0], (y + own["reg"][1]) * 0.8 - reach[1], own)
            if heat[label, y, x] > 0.1 and all(
                (new[0] - old[0]) ** 2 + (new[1] - old[1]) ** 2 > SQUARED_RADII[task] for old, *_ in kept
            ):
                kept.append((new, float(heat[label, y, x]), int(label) + sum(TASKS[:task])))
        found += kept[:83]
    return as_predictions(found)


def sparse_encoder(w, grid, occupied):
    """Dense convolutions on [1, C, x, y, z], masked to the voxels that a sparse one would keep."""

    def layer(x, mask, conv, norm, width, kernel=(3, 3, 3), stride=1, padding=1):
        weight = w.draw(f"pts_middle_encoder.{conv}.weight", width, *kernel, x.shape[1]).permute(0, 4, 1, 2, 3)
        if stride != 1:
            mask = f.conv3d(mask.float(), torch.ones(1, 1, *kernel), None, stride, padding) > 0
        x = f.conv3d(x, weight, None, stride, padding)
        result = torch.zeros_like(x)
        result[0][:, mask[0, 0]] = w.norm(x[0][:, mask[0, 0]].t(), f"pts_middle_encoder.{norm}", 1e-3).t()
        return result, mask

    x, mask = layer(grid, occupied, "conv_input.0", "conv_input.1", 16)
    for level, width in enumerate((16, 32, 64, 128), start=1):
        name = f"encoder_layers.encoder_layer{level}"
        for block in range(2):
            x = x.relu()
            y, _ = layer(x, mask, f"{name}.{block}.conv1", f"{name}.{block}.bn1", width)
            x = x + layer(y.relu(), mask, f"{name}.{block}.conv2", f"{name}.{block}.bn2", width)[0]
        if level < 4:
            x, mask = layer(
                x.relu(), mask, f"{name}.2.0", f"{name}.2.1", 2 * width, stride=2, padding=(1, 1, int(level < 3))
            )
    x, _ = layer(x.relu(), mask, "conv_out.0", "conv_out.1", 128, (1, 1, 3), (1, 1, 2), 0)
    return x.relu().permute(0, 1, 4, 2, 3).flatten(1, 2)


def decoder(w, query, key, query_places, key_places):
    name = "bbox_head.decoder.0"

    def position(places, kind):
        head = f"{name}.{kind}_posembed.position_embedding_head"
        hidden = w.norm(w.conv(places.t()[None], f"{head}.0", 128, 1, bias=True), f"{head}.1", 1e-5).relu()
        return w.conv(hidden, f"{head}.3", 128, 1, bias=True)[0].t()

    def attend(kind, asking, answering):
        attention = f"{name}.{kind}_attn.attn"
        parts = zip(
            (asking, answering, answering),
            w.draw(f"{attention}.in_proj_weight", 384, 128).chunk(3),
            w.draw(f"{attention}.in_proj_bias", 384).chunk(3),
            strict=True,
        )
        q, k, v = (f.linear(*part).view(-1, 8, 16).transpose(0, 1) for part in parts)
        return w.linear(((q @ k.mT / 4).softmax(2) @ v).transpose(0, 1).flatten(1), f"{attention}.out_proj", 128)

    def norm(x, number):
        return f.layer_norm(
            x,
            (128,),
            w.setdefault(f"{name}.norms.{number}.weight", 0.5 + torch.rand(128)),
            w.draw(f"{name}.norms.{number}.bias", 128),
        )

    own = position(query_places, "self")
    query = norm(query + attend("self", query + own, query + own), 0)
    query = norm(query + attend("cross", query + own, key + position(key_places, "cross")), 1)
    return norm(query + w.linear(w.linear(query, f"{name}.ffn.layers.0.0", 256).relu(), f"{name}.ffn.layers.1", 128), 2)


def bevfusion(w, points, reach, proposals):
    shape = (*(round(2 * each / 0.075) for each in reach), 40)
    grid, occupied = torch.zeros(1, 5, *shape[:2], 41), torch.zeros(1, 1, *shape[:2], 41, dtype=torch.bool)
    for (x, y, z), own in grouped(points, (-reach[0], -reach[1], -5), (0.075, 0.075, 0.2), shape, 10).items():
        grid[0, :, x, y, z] = own.mean(0)
        occupied[0, 0, x, y, z] = True
    bev = second(w, sparse_encoder(w, grid, occupied), (128, 256), (5, 5), (1, 2), 256, (1, 2))
    features = w.conv(bev, "bbox_head.shared_conv", 128, 3, bias=True)
    heat = w.conv(w.module(features, "bbox_head.heatmap_head.0", 128, 3), "bbox_head.heatmap_head.1", 10, 3, bias=True)[
        0
    ].sigmoid()
    local_max = f.pad(f.max_pool2d(heat, 3, 1), (1, 1, 1, 1))
    local_max[8:] = heat[8:]
    scores, chosen = (heat * (heat == local_max)).flatten().topk(proposals)
    labels, cells = chosen // heat[0].numel(), chosen % heat[0].numel()
    places = torch.cartesian_prod(*(torch.arange(size) + 0.5 for size in heat.shape[1:]))
    tokens = features[0].flatten(1).t()
    classes = w.conv(f.one_hot(labels, 10).float().t()[None], "bbox_head.class_encoding", 128, 1, bias=True)[0].t()
    query = decoder(w, tokens[cells] + classes, tokens, places[cells], places).t()[None]
    maps = {
        name: w.branch(query, f"bbox_head.prediction_heads.0.{name}", 64, width, 1)[0]
        for name, width in {"center": 2, **BRANCHES, "heatmap": 10}.items()
    }
    rows = []
    for number, label in enumerate(labels.tolist()):
        own = {name: values[:, number] for name, values in maps.items()}
        x, y = (own["center"] + places[cells[number]]) * 0.6 - torch.tensor(reach)
        rows.append((box(x, y, own), float(own["heatmap"][label].sigmoid() * scores[number]), label))
    return as_predictions(rows)
