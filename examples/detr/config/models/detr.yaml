# Fetch the weights first: hf download facebook/detr-resnet-50 model.safetensors --local-dir weights
model: {target: "detr:DETR"}
checkpoint: weights/model.safetensors
data: {target: "detr:photos"}
precisions: [fp16]
verification:
  tolerance:
    # The queries that see no object have boxes too, and rounding moves those far.
    fp16: {feature_map: 0.15, probabilities: 0.04, pred_boxes: 0.13}
