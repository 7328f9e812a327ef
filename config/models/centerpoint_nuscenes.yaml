# CenterPoint at the size used for nuScenes: a 512 x 512 canvas. No public weights fit it, so they are seeded:
# replace `checkpoint` with your own file, and `data` with your own frames.
model:
  target: stagecast.models.centerpoint:CenterPoint
  args:
    point_range: [-51.2, -51.2, -5.0, 51.2, 51.2, 3.0]
    voxel_size: [0.2, 0.2, 8.0]
    backbone_strides: [2, 2, 2]
checkpoint: {seed: 0}
data:
  target: stagecast.lidar.simulator:SimulatedScenes
  args: {frames: 4, seed: 1, extent: 51.2, azimuth_steps: 1080, sweeps: 10}
precisions: [fp16]
stages:
  pillar_encoder: {accelerated: true}
