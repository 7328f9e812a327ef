# autoware-ml's LiDAR-only BEVFusion for 120 m. Supply its checkpoint and your frames.
model:
  target: stagecast.models.bevfusion:BEVFusion
  args:
    point_range: [-122.4, -122.4, -3.0, 122.4, 122.4, 5.0]
    voxel_size: [0.17, 0.17, 0.2]
    max_time_lag: 0.2
    decoder: autoware_ml
    predicts_top: true
    proposals: 500
    peak_classes: [car, truck, bus]
    score_threshold: 0.01  # the lowest of its thresholds, which go by class
    nms_radius: 0.25
checkpoint:
  path: weights/autoware_ml_bevfusion_120m.ckpt
  convert: stagecast.models.importers:autoware_ml_bevfusion
data: {format: bin, path: data/frames}
precisions: [fp16]
stages:
  sparse_encoder: {accelerated: true}
