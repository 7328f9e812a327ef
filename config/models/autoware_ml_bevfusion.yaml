# autoware-ml's LiDAR-only BEVFusion on 0.075 m voxels. Supply its checkpoint and nuScenes.
model:
  target: stagecast.models.bevfusion:BEVFusion
  args:
    decoder: autoware_ml
    predicts_top: true
    border_peaks: filtered
    score_threshold: 0
    nms_radius: 0
checkpoint:
  path: weights/autoware_ml_bevfusion.ckpt
  convert: stagecast.models.importers:autoware_ml_bevfusion
data: {format: nuscenes, path: data/nuscenes}
precisions: [fp16]
stages:
  sparse_encoder: {accelerated: true}
