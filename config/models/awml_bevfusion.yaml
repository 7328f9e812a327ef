# AWML's base LiDAR-only BEVFusion for 120 m. Supply its checkpoint and your frames.
model:
  target: stagecast.models.bevfusion:BEVFusion
  args:
    classes: [car, truck, bus, bicycle, pedestrian]
    point_range: [-122.4, -122.4, -3.0, 122.4, 122.4, 5.0]
    voxel_size: [0.17, 0.17, 0.2]
    points_per_voxel: 10
    use_intensity: false  # its j6gen2 and jpntaxi models have intensity, and 5 octaves
    octaves: 4
    max_time_lag: 0.2
    shared_conv_norm_act: false
    head_norm_epsilon: 1e-5
    branch_channels: 64
    proposals: 500
    peak_classes: [car, truck, bus, bicycle]
    border_peaks: false
    score_threshold: 0
    nms_radius: 0
checkpoint:
  path: weights/awml_bevfusion.pth
  convert: stagecast.models.importers:mmdet3d_bevfusion
data: {format: bin, path: data/frames}
precisions: [fp16]
stages:
  sparse_encoder: {accelerated: true}
