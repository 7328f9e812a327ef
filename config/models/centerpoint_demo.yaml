# A small CenterPoint fitted on simulated scenes. It needs no download and no GPU.
model:
  target: stagecast.models.centerpoint:CenterPoint
  args:
    classes: [car, truck, pedestrian]
    point_range: [-38.4, -38.4, -3.0, 38.4, 38.4, 5.0]
    voxel_size: [0.4, 0.4, 8.0]
    max_pillars: 36864
    backbone_channels: [32, 48, 64]
    backbone_depths: [1, 2, 2]
    backbone_strides: [2, 2, 2]
    neck_channels: 32
    neck_scales: [1, 2, 4]
    head_channels: 32
    score_threshold: 0.3
checkpoint: weights/centerpoint_demo.safetensors
data:
  target: stagecast.lidar.simulator:SimulatedScenes
  args: {frames: 260, seed: 1}
  verification_frames: 16
precisions: [fp32, fp16]
stages:
  pillar_encoder: {accelerated: true}
verification:
  quantized_agreement: {heading: 0.35}
fit:
  data:
    target: stagecast.lidar.simulator:SimulatedScenes
    args: {frames: 8000, seed: 0}
  steps: 1500
  batch_size: 4
