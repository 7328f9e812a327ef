# A small BEVFusion (LiDAR only) fitted on simulated scenes. It needs no download and no GPU.
model:
  target: stagecast.models.bevfusion:BEVFusion
  args:
    classes: [car, truck, pedestrian]
    point_range: [-38.4, -38.4, -3.0, 38.4, 38.4, 5.0]
    voxel_size: [0.2, 0.2, 0.2]
    max_time_lag: 0.2
    max_voxels: [40000, 40000, 20000, 10000]
    sparse_channels: [16, 16, 16, 32]
    sparse_blocks: 1
    backbone_channels: [32, 48]
    backbone_depths: [2, 2]
    neck_channels: 32
    head_channels: 32
    attention_heads: 2
    feedforward_channels: 64
    branch_channels: 32
    proposals: 64
    peak_classes: [car, truck]
    score_threshold: 0.12
    nms_radius: 1.5
    nms_classes: 2
checkpoint: weights/bevfusion_demo.safetensors
data:
  target: stagecast.lidar.simulator:SimulatedScenes
  args: {frames: 260, seed: 1}
  verification_frames: 16
precisions: [fp32, fp16]
stages:
  sparse_encoder: {accelerated: true}
verification:
  quantized_agreement: {heading: 0.4}
fit:
  data:
    target: stagecast.lidar.simulator:SimulatedScenes
    args: {frames: 8000, seed: 0}
  steps: 1500
