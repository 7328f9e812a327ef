# BEVFusion (LiDAR only) at the size used for nuScenes. No public weights fit it, so they are seeded:
# replace `checkpoint` with your own file, and `data` with your own frames.
model:
  target: stagecast.models.bevfusion:BEVFusion
  args:
    point_range: [-54.0, -54.0, -5.0, 54.0, 54.0, 3.0]
    voxel_size: [0.075, 0.075, 0.2]
    proposals: 200
checkpoint: {seed: 0}
data:
  target: stagecast.lidar.simulator:SimulatedScenes
  args: {frames: 2, seed: 1, extent: 54.0, azimuth_steps: 1080, sweeps: 6}
precisions: [fp16]
stages:
  sparse_encoder: {accelerated: true}
