"""The process that measures one model under one backend, and prints its figures as JSON."""

from __future__ import annotations

import copy
import json
import statistics
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .inputs import DEVICE
from .timing import setting, timed

_Task = tuple[nn.Module, Callable[[Any], Tensor]]
_STEPS = 15


def _predicting_words(kind: str, batch: int, length: int, is_small: bool, **settings: Any) -> _Task:
    import transformers

    if is_small:
        batch, length = 2, 16
        settings |= {"vocab_size": 203, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 8}
    config = transformers.AutoConfig.for_model(kind, use_cache=False, **settings)
    words = torch.randint(config.vocab_size, (batch, length), device=DEVICE)
    return transformers.AutoModelForCausalLM.from_config(config), lambda model: model(words, labels=words).loss


def gpt2(is_small: bool) -> _Task:
    no_dropout = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    return _predicting_words("gpt2", 16, 1024, is_small, **no_dropout)


def llama(is_small: bool) -> _Task:
    widths = {"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 128 if is_small else 8192}
    counts = {"num_hidden_layers": 8, "num_attention_heads": 32, "num_key_value_heads": 8}
    return _predicting_words("llama", 4, 2048, is_small, **widths, **counts)


def resnet50(is_small: bool) -> _Task:
    import torchvision

    network = torchvision.models.resnet50().to(memory_format=torch.channels_last)
    for name, parameter in network.named_parameters():
        if name.endswith("bn3.weight"):  # quiet branches, or rounding would swamp the gradients of random weights
            nn.init.constant_(parameter, 0.05)
    count, side = (4, 64) if is_small else (256, 224)
    images = torch.randn(count, side, side, 3, device=DEVICE, dtype=torch.bfloat16).permute(0, 3, 1, 2)
    classes = torch.randint(1000, (count,), device=DEVICE)
    return network, lambda model: nn.functional.cross_entropy(model(images.type_as(model.fc.bias)).float(), classes)


def measure(name: str, backend: str, is_small: bool, only_start: bool) -> dict[str, float]:
    torch.manual_seed(0)
    model, loss_of = globals()[name](is_small)
    model.to(DEVICE, torch.bfloat16)

    def seconds_of_step(runner: Any) -> float:
        runner.zero_grad()
        return timed(lambda: loss_of(runner).backward(), waits=True)[0]

    seconds_of_step(model)  # the libraries' own start-up is no backend's doing
    runner = model if backend == "eager" else torch.compile(model, backend=backend)
    start = seconds_of_step(runner)
    if only_start:
        return {"warm_start_s": start}
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
    step = statistics.median(seconds_of_step(runner) for _ in range(1 if is_small else _STEPS))
    peak = torch.cuda.max_memory_allocated() if DEVICE == "cuda" else 0
    reference = copy.deepcopy(model).float()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        seconds_of_step(reference)
    errors = [
        float(torch.dist(ours.grad.float(), exact.grad) / exact.grad.norm())
        for ours, exact in zip(model.parameters(), reference.parameters(), strict=True)
    ]
    figures = {"step_ms": step * 1e3, "cold_start_s": start, "peak_gib": peak / 2**30}
    return figures | {"gradient_error": statistics.mean(errors)}


if __name__ == "__main__":
    print(json.dumps({"setting": setting(), "row": measure(**json.loads(sys.argv[1]))}))
