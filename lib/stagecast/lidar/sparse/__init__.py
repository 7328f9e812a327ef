"""Sparse 3D convolution with spconv 2's semantics and weight layout. docs/sparse.md explains its forms."""

from stagecast.lidar.sparse.modules import SparseConv3d, SparseModule, SparseSequential, SparseTensor, SubMConv3d
from stagecast.lidar.sparse.stages import sparse_stages

__all__ = ["SparseConv3d", "SparseModule", "SparseSequential", "SparseTensor", "SubMConv3d", "sparse_stages"]
