# mmdetection3d's public LiDAR-only BEVFusion on 0.075 m voxels. Supply its checkpoint and nuScenes.
model:
  target: stagecast.models.bevfusion:BEVFusion
  args:
    classes: [car, truck, construction_vehicle, bus, trailer, barrier, motorcycle, bicycle, pedestrian, traffic_cone]
    points_per_voxel: 10
    encode_means: false
    shared_conv_norm_act: false
    head_norm_epsilon: 1e-5
    branch_channels: 64
    peak_classes: [car, truck, construction_vehicle, bus, trailer, barrier, motorcycle, bicycle]
    border_peaks: false
    score_threshold: 0
    nms_radius: 0
checkpoint:
  path: weights/mmdet3d_bevfusion.pth
  convert: stagecast.models.importers:mmdet3d_bevfusion
data: {format: nuscenes, path: data/nuscenes}
precisions: [fp16]
stages:
  sparse_encoder: {accelerated: true}
