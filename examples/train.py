"""Trains a small transformer to count upwards, through the torch.compile backend."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

import nvfuser

WORDS, WIDTH, HEADS, LENGTH = 97, 64, 4, 32


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.merge = nn.Linear(WIDTH, WIDTH)
        self.mix = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH), nn.Dropout(0.1)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.project(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        return x + self.mix(x)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(WORDS, WIDTH), Block(), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WORDS)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    @torch.compile(backend="nvfuser")
    def loss_of(words: Tensor) -> Tensor:
        with torch.autocast(device, torch.bfloat16):
            return functional.cross_entropy(model(words[:, :-1]).flatten(0, 1), words[:, 1:].flatten())

    update = torch.compile(optimizer.step, backend="nvfuser")
    with nvfuser.report() as report:
        for step in range(41):
            words = (torch.randint(WORDS, (16, 1), device=device) + torch.arange(LENGTH + 1, device=device)) % WORDS
            loss = loss_of(words)
            loss.backward()
            update()
            optimizer.zero_grad()
            if step % 10 == 0:
                print(f"step {step}: loss {loss.item():.3f}")
    print(report)


if __name__ == "__main__":
    main()
