"""Takes Philox seeds and offsets from torch's default generators."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from ._support.locks import Lock

_CPU = -1
_WORDS_PER_DRAW = 4  # torch's offset counts the words of a Philox block

# Torch's own lock covers reading the offset and setting it, but not both together.
_lock = Lock()


def _signed(seed: int) -> int:
    return seed - (seed >> 63 << 64)


def _twister_place(generator: torch.Generator) -> tuple[int, int]:
    """A Mersenne Twister makes its words in batches: 48 bits that name this batch, and its count of used words."""
    _seed, _left, used, first, second = generator.get_state()[:40].view(torch.int64).tolist()
    return first << 16 ^ second, used


def _advance(generator: torch.Generator, words: int) -> None:
    torch.empty(words, dtype=torch.int32, device="cpu").random_(generator=generator)


@functools.lru_cache(maxsize=1)
def _first_batches(seed: int) -> tuple[int, int]:
    generator = torch.Generator().manual_seed(seed)
    before, _ = _twister_place(generator)
    _advance(generator, 1)
    return before, _twister_place(generator)[0]


def _next_on_cpu(draws: int) -> tuple[int, int]:
    """The CPU's generator has no offset, so one is read off its state, which seeding and `set_rng_state` then restore.

    It counts from 0 through the first batch of 624 words, and jumps to an unrelated place for each later one.
    """
    generator = torch.default_generator
    seed, (batch, used) = generator.initial_seed(), _twister_place(generator)
    _advance(generator, draws)
    return _signed(seed), used if batch in _first_batches(seed) else (batch << 14) + used


def next_state(device_index: int, draws: int) -> tuple[int, int] | tuple[Tensor, Tensor]:
    """Reserve `draws` consecutive offsets, and return the seed and the first of them."""
    if device_index == _CPU:
        with _lock:
            return _next_on_cpu(draws)
    if torch.cuda.is_current_stream_capturing():
        # Numbers would be frozen into the graph, while torch's own draws are fresh at every replay.
        words = torch.empty(2, dtype=torch.int64, device=torch.device("cuda", device_index))
        seed, offset = words.random_() if draws else words
        return seed, offset
    if not draws:  # the caller only looks for a program, which any two numbers find
        return 0, 0
    if not torch.cuda.default_generators:
        torch.cuda.init()
    # This one shares the default generator's state. `set_offset` on that itself would make cuDNN's recurrent layers
    # build their dropout state again.
    generator = torch.cuda.default_generators[device_index].graphsafe_get_state()
    with _lock:
        used = generator.get_offset()
        generator.set_offset(used + _WORDS_PER_DRAW * draws)
        return _signed(generator.initial_seed()), used // _WORDS_PER_DRAW
