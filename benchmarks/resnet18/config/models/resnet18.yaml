# Fetch the weights first: hf download timm/resnet18.a1_in1k model.safetensors --local-dir weights
model: {target: "resnet:ResNet18"}
checkpoint: weights/model.safetensors
data: {target: "resnet:photos"}
precisions: [fp16]
