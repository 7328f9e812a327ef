"""BEVFusion's LiDAR branch (Liu et al., ICRA 2023) with the TransFusion head (Bai et al., CVPR 2022)."""

from stagecast.models.bevfusion.model import BEVFusion

__all__ = ["BEVFusion"]
