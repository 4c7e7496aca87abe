"""A very small editing model."""

import zlib
from collections.abc import Sequence

import torch
from torch import nn
from torch.nn import functional

_WORDS, _WIDTH = 512, 32


class Editor(nn.Module):
    """Predicts each pixel's change, with features that the prompt's words scale and shift."""

    def __init__(self) -> None:
        super().__init__()
        self.words = nn.EmbeddingBag(_WORDS, _WIDTH)
        self.modulation = nn.Linear(_WIDTH, 2 * _WIDTH)
        self.first = nn.Linear(3, _WIDTH)
        self.second = nn.Linear(_WIDTH, _WIDTH)
        self.last = nn.Linear(_WIDTH, 3)

    def forward(self, source: torch.Tensor, prompts: Sequence[str]) -> torch.Tensor:
        words = [[zlib.crc32(word.encode()) % _WORDS for word in p.split()] for p in prompts]
        starts = torch.tensor([0, *map(len, words[:-1])], device=source.device).cumsum(0)
        numbers = torch.tensor([word for row in words for word in row], device=source.device)
        scale, shift = self.modulation(self.words(numbers, starts))[:, None].chunk(2, -1)
        pixels = source.flatten(2).transpose(1, 2)
        features = functional.relu(torch.addcmul(shift, self.first(pixels), 1 + scale))
        change = self.last(functional.relu(self.second(features)))
        return source + change.transpose(1, 2).reshape(source.shape)
