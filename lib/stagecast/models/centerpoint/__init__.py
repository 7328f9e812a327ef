"""CenterPoint on pillars (Yin, Zhou and Krähenbühl, CVPR 2021)."""

from stagecast.models.centerpoint.model import CenterPoint

__all__ = ["CenterPoint"]
