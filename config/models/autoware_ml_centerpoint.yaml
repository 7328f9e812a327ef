# autoware-ml's CenterPoint for 120 m. Supply its checkpoint and your frames.
model:
  target: stagecast.models.centerpoint:CenterPoint
  args:
    point_range: [-122.4, -122.4, -3.0, 122.4, 122.4, 5.0]
    voxel_size: [0.24, 0.24, 8.0]
    backbone_strides: [1, 2, 2]
    score_threshold: 0
    nms_per_class: true
checkpoint:
  path: weights/autoware_ml_centerpoint.ckpt
  convert: stagecast.models.importers:autoware_ml_centerpoint
data: {format: bin, path: data/frames}
precisions: [fp16]
stages:
  pillar_encoder: {accelerated: true}
  backbone_neck_head: {accelerated: true}
