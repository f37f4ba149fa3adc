"""The tools that `speed.py` compares with, which it runs in a separate environment.

Each input line is a JSON [name, path], and its output line is the duration of one call in seconds.
Networks have random weights, which does not affect their latency.
"""

import json
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import cache
from importlib import import_module

import numpy as np
from PIL import Image

PYIFD = {"dct": "DCT", "noi1": "GetNoiseMap", "blk": "GetBlockGrid", "cfa1": "CFA1"}
SKETCH_WIDTH = 16384
ANCHOR_COUNT = 12


def read_tensor(path: str) -> object:
    import torch

    pixels = np.array(Image.open(path).convert("RGB"))
    return torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255


def create_sparse_vit() -> Callable[[str], object]:
    import torch
    from IMDLBenCo.model_zoo import SparseViT

    model, mask = SparseViT().eval(), torch.zeros(1, 1, 512, 512)
    return torch.inference_mode()(lambda path: model(read_tensor(path), mask)["pred_mask"].numpy())


def create_rgbn(depth: int, training: bool) -> Callable[[str], object]:
    """Build two ResNets, an RPN, conv5 on each region and a tensor sketch.

    The losses are stubs and there is no anchor matching, which favors this implementation.
    """
    import torch
    from torch import nn
    from torchvision import models, ops

    torch.set_flush_denormal(True)  # As TensorFlow does; random weights can produce many.
    trunks, conv5s = nn.ModuleList(), nn.ModuleList()
    for _ in range(2):
        resnet = getattr(models, f"resnet{depth}")(norm_layer=ops.FrozenBatchNorm2d)
        for layer in resnet.layer4.modules():
            if isinstance(layer, nn.Conv2d):
                layer.stride = (1, 1)
        trunks.append(nn.Sequential(*list(resnet.children())[:7]))
        conv5s.append(resnet.layer4)
    trunks[0][:5].requires_grad_(False)
    channels = resnet.fc.in_features
    srm = torch.randn(3, 3, 5, 5)
    rpn = nn.Sequential(
        nn.Conv2d(channels // 2, 512, 3, padding=1), nn.ReLU(), nn.Conv2d(512, 5 * ANCHOR_COUNT, 1)
    )
    classify, regress = nn.Linear(SKETCH_WIDTH, 2), nn.Linear(channels, 4)
    hashes = [
        (torch.randint(SKETCH_WIDTH, (channels,)), torch.randn(channels).sign()) for _ in "ab"
    ]
    modules = nn.ModuleList([trunks, conv5s, rpn, classify, regress])
    # Random ResNets without normalization would otherwise overflow.
    for layer in modules.modules():
        if isinstance(layer, ops.FrozenBatchNorm2d):
            layer.weight.fill_(0.5)
    optimizer = torch.optim.SGD(
        [parameter for parameter in modules.parameters() if parameter.requires_grad], 1e-6, 0.9
    )
    candidate_count, region_count = (12000, 64) if training else (6000, 300)
    corners = torch.rand(candidate_count, 2) * torch.tensor([600, 300])
    boxes = torch.cat([corners, corners + 32 + torch.rand(candidate_count, 2) * 260], 1)

    def run_step(path: str) -> object:
        image = read_tensor(path)
        maps = trunks[0](image), trunks[1](nn.functional.conv2d(image, srm, padding=2))
        rpn_outputs = rpn(maps[0])
        scores = rpn_outputs[:, :ANCHOR_COUNT].flatten().topk(candidate_count).values.detach()
        proposals = boxes[ops.nms(boxes, scores, 0.7)[:region_count]]
        crops = [
            conv5(ops.roi_align(features, [proposals], 7, 1 / 16, 1))
            for conv5, features in zip(conv5s, maps, strict=True)
        ]
        spectra = []
        for crop, (buckets, signs) in zip(crops, hashes, strict=True):
            rows = crop.flatten(2).transpose(1, 2) * signs
            sketch = rows.new_zeros(*rows.shape[:2], SKETCH_WIDTH).index_add_(2, buckets, rows)
            spectra.append(torch.fft.rfft(sketch))
        pooled = torch.fft.irfft((spectra[0] * spectra[1]).mean(1))
        fused = nn.functional.normalize(pooled.sign() * (pooled.abs() + 1e-6).sqrt())
        outputs = rpn_outputs, classify(fused), regress(crops[0].mean((2, 3)))
        if training:
            optimizer.zero_grad()
            torch.stack([output.tanh().square().mean() for output in outputs]).sum().backward()
            optimizer.step()
        return outputs

    return run_step if training else torch.inference_mode()(run_step)


@cache
def get_peer(name: str) -> Callable[[str], object]:
    if name in PYIFD:
        return getattr(import_module(f"pyIFD.{name.upper()}"), PYIFD[name])
    if name == "sparsevit":
        return create_sparse_vit()
    return create_rgbn(18, True) if name == "rgbn-step" else create_rgbn(101, False)


if __name__ == "__main__":
    for line in sys.stdin:
        name, path = json.loads(line)
        with redirect_stdout(sys.stderr):
            function = get_peer(name)
            start = time.perf_counter()
            function(path)
        print(time.perf_counter() - start, flush=True)
