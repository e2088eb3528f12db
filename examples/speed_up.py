"""Speeds up a training step of a small transformer, and shows where its time goes before and after."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

import nvfuser

WORDS, WIDTH, HEADS, BATCH, LENGTH = 32000, 768, 12, 16, 1024


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norms = nn.ModuleList([nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)])
        self.project = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.merge = nn.Linear(WIDTH, WIDTH, bias=False)
        self.up = nn.Linear(WIDTH, 6 * WIDTH, bias=False)
        self.down = nn.Linear(3 * WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.project(self.norms[0](x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        gate, up = self.up(self.norms[1](x)).chunk(2, -1)
        return x + self.down(functional.silu(gate) * up)


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.block = Block()
        self.head = nn.Linear(WIDTH, WORDS, bias=False)

    def forward(self, words: Tensor, following: Tensor) -> Tensor:
        logits = self.head(self.block(self.embed(words)))
        return functional.cross_entropy(logits.flatten(0, 1).float(), following.flatten())


def main() -> None:
    # Tensors on the meta device have no data, so without a GPU the times are estimates.
    with torch.device("cuda" if torch.cuda.is_available() else "meta"):
        model = LanguageModel().bfloat16()
        words, following = torch.randint(WORDS, (2, BATCH, LENGTH))

    def step(loss_of: Callable[[Tensor, Tensor], Tensor]) -> None:
        loss_of(words, following).backward()
        model.zero_grad()

    before = nvfuser.profile(step, model)
    print("Plain PyTorch", before.table(limit=5), sep="\n", end="\n\n", flush=True)
    after = nvfuser.profile(step, torch.compile(model, backend="nvfuser"))
    print('With backend="nvfuser"', after.table(limit=12), sep="\n", end="\n\n")
    print(f"{'Estimated' if after.is_estimate else 'Measured'} speed-up: {before.step_ms / after.step_ms:.2f} times")


if __name__ == "__main__":
    main()
