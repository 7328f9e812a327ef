model: {target: "nets:Net", args: {width: 64}}
checkpoint: {seed: 0}  # or the path of your weights
data: {target: "nets:samples"}
precisions: [fp32, fp16]
