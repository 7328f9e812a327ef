# Fetch the weights first: hf download facebook/detr-resnet-50 model.safetensors --local-dir weights
model: {target: "detr:DETR"}
checkpoint: weights/model.safetensors
data: {target: "detr:photos"}
precisions: [fp16]
