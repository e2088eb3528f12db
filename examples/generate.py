"""Decodes a Hugging Face model with a static cache, in eager and compiled, and prints the tokens a second of each."""

from __future__ import annotations

import argparse
import time
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, CompileConfig


def timed_generate(model: Any, prompt: Any, tokens: int, **settings: Any) -> tuple[Tensor, float]:
    """The new tokens, and how many of them come in a second once everything is compiled."""
    settings |= {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False}
    for _ in range(2):
        start = time.perf_counter()
        written = model.generate(**prompt, cache_implementation="static", **settings)[0, -tokens:].cpu()
    return written, tokens / (time.perf_counter() - start)


def main() -> None:
    has_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--prompt", default="A compiler is a program that")
    parser.add_argument("--tokens", type=int, default=256 if has_gpu else 8)
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    options = parser.parse_args()
    if options.tokens < 1:
        parser.error("--tokens must be at least 1")

    device = "cuda" if has_gpu else "cpu"
    model: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype)
    model.to(device)
    tokenizer: Any = AutoTokenizer.from_pretrained(options.model)
    prompt = tokenizer(options.prompt, return_tensors="pt").to(device)

    # `generate` runs the prompt in eager, and compiles the step that makes each further token.
    runs: dict[str, dict[str, Any]] = {"eager": {"disable_compile": True}}
    if has_gpu:
        runs["nvfuser"] = {"compile_config": CompileConfig(backend="nvfuser", fullgraph=True)}
    for name, settings in runs.items():
        written, speed = timed_generate(model, prompt, options.tokens, **settings)
        print(f"{name}: {speed:.1f} tokens a second\n{options.prompt}{tokenizer.decode(written)}\n")
    if not has_gpu:
        print("There is no GPU, so `generate` compiles nothing.")


if __name__ == "__main__":
    main()
