"""The models of keras_models.py in plain PyTorch, as a peer for `harness.peer_process`."""

import sys
import time

import torch
from torch import nn

_VOCABULARY = 5000


class _MeanOverTokens(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.mean(dim=1)


def _model_and_inputs(name: str, count: int) -> tuple[nn.Module, torch.Tensor]:
    if name == "mlp":
        hidden = [nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()]
        return nn.Sequential(*hidden, nn.Linear(256, 1)), torch.rand(count, 256)
    if name == "transformer":
        blocks = [nn.TransformerEncoderLayer(64, 4, 256, 0, batch_first=True) for _ in range(2)]
        parts = [nn.Embedding(_VOCABULARY, 64), *blocks, _MeanOverTokens(), nn.Linear(64, 1)]
        return nn.Sequential(*parts), torch.randint(_VOCABULARY, (count, 32))
    parts, before = [], 3
    for channels, stride in ((16, 2), (32, 2), (32, 1), (64, 2), (64, 1), (128, 2), (128, 1)):
        convolution = nn.Conv2d(before, channels, 3, stride, 1, bias=False)
        parts += [convolution, nn.BatchNorm2d(channels), nn.ReLU(inplace=True)]
        before = channels
    model = nn.Sequential(*parts, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(before, 1))
    images = torch.rand(count, 64, 64, 3).permute(0, 3, 1, 2)
    return model.to(memory_format=torch.channels_last), images


def examples_per_second(name: str, batch_size: int, steps: int) -> float:
    model, inputs = _model_and_inputs(name, batch_size * steps)
    targets = torch.rand(len(inputs), 1)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    for step, rows in enumerate(torch.randperm(len(inputs)).split(batch_size)):
        if step == steps // 10:
            started = time.perf_counter()
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs[rows]), targets[rows]).backward()
        optimizer.step()
    return (steps - steps // 10) * batch_size / (time.perf_counter() - started)


if __name__ == "__main__":
    print("ready", flush=True)
    for line in sys.stdin:
        name, batch_size, steps = line.split()
        print(examples_per_second(name, int(batch_size), int(steps)), flush=True)
