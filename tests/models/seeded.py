"""Weights that depend only on their names and shapes, so that another framework's model can be given the same."""

import itertools
import math
import re
import zlib
from pathlib import Path

import numpy as np
import torch

from stagecast.lidar.grid import POINT_FEATURES

UPSTREAM = Path(__file__).with_name("upstream")
# These layers read metres, cells and intensities, which are some tens where other inputs are about 1.
ON_RAW_VALUES = r"(pfn_layers\.0\.linear|_posembed\.\w+\.0|_pos_encoding\.proj\.0|stem\.(0|conv))\.weight"
BEFORE_NO_RELU = r"attn|ffn|mlp|cpe|proj|seg_head|classifier|(reg|center|height|dim|rot|vel|heatmap\w*)\.[13]\."


def seeded(name, shape):
    """Uniform, and scaled so that a frame's features neither fade nor grow from layer to layer."""
    values = torch.from_numpy(np.random.default_rng(zlib.crc32(name.encode())).random(shape, np.float32)) * 2 - 1
    if len(shape) == 1:
        return 1 + values / 2 if name.endswith((".weight", ".running_var")) else values / 20
    is_raw = re.search(ON_RAW_VALUES, name) or ("conv_input" in name and shape[-1] == POINT_FEATURES)
    if is_raw:
        gain = 0.1
    elif re.search(BEFORE_NO_RELU, name):
        gain = 1
    else:
        gain = 1.3
    return values * gain * math.sqrt(3 / math.prod(shape[1:]))


def state_dict_of(layers):
    """Each line of upstream/<layers>.txt is a name and a shape. Braces hold alternatives, and `*` is a BatchNorm."""
    weights = {}
    for line in (UPSTREAM / f"{layers}.txt").read_text().splitlines():
        pattern, *shape = line.replace("*", "{weight,bias,running_mean,running_var}").split()
        for parts in itertools.product(*(re.findall(r"\w+", part) for part in pattern.split("."))):
            name = ".".join(parts)
            # autoware-ml's BEVFusion holds its sparse layers under two names.
            weights[name] = seeded(name.removeprefix("lidar_feature_extractor."), tuple(map(int, shape)))
    return weights
