# CenterPoint at the size used for 120 m range: a 1020 x 1020 canvas. No public weights fit it, so they are seeded:
# replace `checkpoint` with your own file, and `data` with your own frames.
model:
  target: stagecast.models.centerpoint:CenterPoint
  args:
    point_range: [-122.4, -122.4, -3.0, 122.4, 122.4, 5.0]
    voxel_size: [0.24, 0.24, 8.0]
    backbone_strides: [1, 2, 2]
checkpoint: {seed: 0}
data:
  target: stagecast.lidar.simulator:SimulatedScenes
  args: {frames: 4, seed: 1, extent: 122.4, azimuth_steps: 1080, sweeps: 2, beams: 128}
precisions: [fp16]
stages:
  pillar_encoder: {accelerated: true}
