"""ResNet-18 with timm's parameter names. It has no build_stages(), so stagecast deploys it as one graph.

With timm installed, `model: {target: "timm:create_model", args: {model_name: resnet18}}` does the same.
"""

import torch
from torch import nn
from torch.nn import functional

MEAN, DEVIATION = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[:, :, None, None]


class Block(nn.Module):
    def __init__(self, before: int, width: int) -> None:
        super().__init__()
        stride = width // before
        self.conv1, self.bn1 = nn.Conv2d(before, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)
        shortcut = [nn.Conv2d(before, width, 1, stride, bias=False), nn.BatchNorm2d(width)]
        self.downsample = nn.Sequential(*shortcut) if stride > 1 else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


class ResNet18(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Block(max(width // 2, 64), width), Block(width, width)) for width in (64, 128, 256, 512)
        )
        self.fc = nn.Linear(512, 1000)

    def forward(self, image: torch.Tensor) -> dict[str, torch.Tensor]:
        x = functional.max_pool2d(self.bn1(self.conv1(image)).relu(), 3, 2, 1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return {"logits": self.fc(x.mean(dim=(2, 3)))}


def photos() -> list[dict[str, torch.Tensor]]:
    """Four crops of each of scikit-learn's two photographs: a temple, then a flower."""
    from sklearn.datasets import load_sample_images  # here, so that jobs which need only the model skip it

    samples = []
    for photo in load_sample_images().images:
        image = (torch.tensor(photo).permute(2, 0, 1) / 255 - MEAN) / DEVIATION
        for left in (40, 80, 120, 160):
            square = image[None, :, :, left : left + image.shape[1]]
            samples.append({"image": functional.interpolate(square, 224, mode="bilinear", antialias=True)})
    return samples
