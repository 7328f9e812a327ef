"""Point Transformer V3 (Wu et al., CVPR 2024), for semantic segmentation."""

from stagecast.models.ptv3.model import PTv3

__all__ = ["PTv3"]
