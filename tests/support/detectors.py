"""A small detector in the manner of YOLO, whose height and width must be multiples of 32."""

import torch
from torch import nn
from torch.nn import functional


def block(channels_in, channels_out, stride=1):
    convolution = nn.Conv2d(channels_in, channels_out, 3, stride, 1, bias=False)
    # With PyTorch's default weights the image would fade away, and any graph would match.
    nn.init.kaiming_normal_(convolution.weight)
    return nn.Sequential(convolution, nn.BatchNorm2d(channels_out), nn.SiLU())


class Yolo(nn.Module):
    """A backbone with strides up to 32, an upsampling neck, and a head that decodes its boxes on a grid."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(block(3, 8, 2), block(8, 8, 2), block(8, 8, 2), block(8, 16, 2))
        self.down = block(16, 16, 2)
        self.neck = block(32, 16)
        self.heads = nn.ModuleList([nn.Conv2d(16, 7, 1), nn.Conv2d(16, 7, 1)])

    def forward(self, images):
        fine = self.stem(images)
        coarse = self.down(fine)
        fine = self.neck(torch.cat([functional.interpolate(coarse, scale_factor=2.0), fine], 1))
        centres, scores = [], []
        for head, features, stride in zip(self.heads, (fine, coarse), (16, 32), strict=True):
            cells = head(features).sigmoid().flatten(2).transpose(1, 2)
            y, x = torch.meshgrid(torch.arange(features.shape[2]), torch.arange(features.shape[3]), indexing="ij")
            centres.append((cells[..., :2] + torch.stack([x, y], -1).reshape(1, -1, 2)) * stride)
            scores.append(cells[..., 2:])
        return {"centres": torch.cat(centres, 1), "scores": torch.cat(scores, 1)}


def yolo():
    torch.manual_seed(0)
    return Yolo().eval(), torch.randn(1, 3, 128, 160)
