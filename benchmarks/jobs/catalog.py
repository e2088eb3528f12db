"""The jobs: public architectures with random weights, each with the step that a user would repeat."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from ..inputs import DEVICE

Step: TypeAlias = Callable[[], list[Tensor]]
"""Does the work once, and returns what is compared with eager's."""
Job: TypeAlias = Callable[[str], Step]
"""Makes the step for a backend."""

_TINY = {"vocab_size": 203, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}


def _under(backend: str, function: Any, mode: str | None = None) -> Any:
    return function if backend == "eager" else torch.compile(function, backend=backend, mode=mode)


def _text_model(head: str, kind: str, is_small: bool, **settings: Any) -> Any:
    import transformers

    config = transformers.AutoConfig.for_model(kind, use_cache=False, **settings | (_TINY if is_small else {}))
    with torch.device(DEVICE):
        return getattr(transformers, head).from_config(config)


def _words(model: Any, is_small: bool, batch: int, length: int) -> Tensor:
    """Random tokens, past the special ones."""
    return torch.randint(4, model.config.vocab_size, (2, 16) if is_small else (batch, length), device=DEVICE)


def _image_model(name: str, is_small: bool, batch: int, layout: torch.memory_format) -> tuple[nn.Module, Tensor]:
    import timm

    model = timm.create_model(name).to(DEVICE, memory_format=layout)
    images = torch.randn(2 if is_small else batch, *model.pretrained_cfg["input_size"], device=DEVICE)
    return model, images.contiguous(memory_format=layout)


def _training(model: nn.Module, loss_of: Callable[[Any], Tensor], *, has_dropout: bool) -> Job:
    """Forward and backward. The gradients are compared, or with dropout, whose masks differ, only the loss."""
    parameters = [each for each in model.train().parameters() if each.requires_grad]
    is_mixed = all(each.dtype == torch.float32 for each in model.parameters())

    def step(runner: Any) -> list[Tensor]:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=is_mixed):
            loss = loss_of(runner)
        loss.backward()
        results = [loss.detach()] if has_dropout else [each.grad for each in parameters if each.grad is not None]
        for each in parameters:
            each.grad = None
        return results

    return lambda backend: partial(step, _under(backend, model))


def _inference(model: nn.Module, result_of: Callable[[Any], Tensor], mode: str | None = None) -> Job:
    model.to(torch.bfloat16).eval()

    @torch.no_grad()
    def step(runner: Any) -> list[Tensor]:
        return [result_of(runner)]

    return lambda backend: partial(step, _under(backend, model, mode))


def _train_roberta(is_small: bool) -> Job:
    """An encoder on a padded batch, so attention has a mask."""
    model = _text_model("AutoModelForMaskedLM", "roberta", is_small, num_hidden_layers=6)
    words = _words(model, is_small, 24, 384)
    lengths = torch.linspace(words.shape[1] // 2, words.shape[1], len(words), device=DEVICE)
    mask = (torch.arange(words.shape[1], device=DEVICE) < lengths[:, None]).long()
    labels = words.where(mask.bool(), -100)
    return _training(model, lambda run: run(words, attention_mask=mask, labels=labels).loss, has_dropout=True)


def _train_bart(is_small: bool) -> Job:
    """An encoder and a decoder, with attention from one to the other."""
    sizes = {"layers": 1 if is_small else 3, "attention_heads": 4 if is_small else 16}
    settings = {f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()}
    model = _text_model("AutoModelForSeq2SeqLM", "bart", is_small, **settings)
    source, summary = _words(model, is_small, 16, 512), _words(model, is_small, 16, 128)
    return _training(model, lambda run: run(source, labels=summary).loss, has_dropout=True)


def _train_llama_lora(is_small: bool) -> Job:
    """Adapters on a frozen bfloat16 decoder with grouped queries."""
    import peft

    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 4, "num_key_value_heads": 4}
    model = _text_model("AutoModelForCausalLM", "llama", is_small, **sizes).to(torch.bfloat16)
    words = _words(model, is_small, 4, 1024)
    # By default one matrix of each adapter starts as zeros, and so would the other's gradient.
    adapters = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
    return _training(peft.get_peft_model(model, adapters), lambda run: run(words, labels=words).loss, has_dropout=False)


def _train_on_images(name: str, batch: int, layout: torch.memory_format, is_small: bool) -> Job:
    model, images = _image_model(name, is_small, batch, layout)
    classes = torch.randint(1000, images.shape[:1], device=DEVICE)
    return _training(model, lambda run: nn.functional.cross_entropy(run(images), classes), has_dropout=False)


def _optimize_pythia(is_small: bool) -> Job:
    """Clipping and AdamW. Eager has torch's fused optimiser, which is the one to beat."""
    sizes = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
    starts = [each.detach() for each in _text_model("AutoModelForCausalLM", "gpt_neox", is_small, **sizes).parameters()]
    gradients = [torch.randn_like(each) for each in starts]

    def job(backend: str) -> Step:
        parameters: list[Tensor] = [nn.Parameter(each.clone()) for each in starts]
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient.clone()
        optimizer = torch.optim.AdamW(parameters, fused=backend == "eager" or None, foreach=backend != "eager" or None)

        def update() -> None:
            nn.utils.clip_grad_norm_(parameters, max_norm=1.0, foreach=True)
            optimizer.step()

        run = _under(backend, update)

        def step() -> list[Tensor]:
            run()
            return parameters

        return step

    return job


def _infer_resnext(is_small: bool) -> Job:
    model, images = _image_model("resnext50_32x4d", is_small, 96, torch.channels_last)
    images = images.bfloat16()
    return _inference(model, lambda run: run(images))


def _infer_distilbert(is_small: bool) -> Job:
    """One short request, under CUDA graphs."""
    model = _text_model("AutoModel", "distilbert", is_small)
    words = _words(model, is_small, 1, 128)
    return _inference(model, lambda run: run(words).last_hidden_state, "reduce-overhead")


def _decode(kind: str, batch: int, sizes: dict[str, int], is_small: bool) -> Job:
    """One more token from a half-full static cache, compiled as `generate` does it."""
    import transformers

    sizes = sizes | ({"num_key_value_heads": 2, "intermediate_size": 64} if is_small else {})
    model = _text_model("AutoModelForCausalLM", kind, is_small, **sizes).to(torch.bfloat16).eval()
    prompt = _words(model, is_small, batch, 384)
    token = prompt[:, -1:].clone()

    @torch.no_grad()
    def job(backend: str) -> Step:
        cache = transformers.StaticCache(config=model.config, max_cache_len=2 * prompt.shape[1])
        model(prompt, past_key_values=cache, use_cache=True, logits_to_keep=1)
        run = _under(backend, model, "reduce-overhead")
        return torch.no_grad()(lambda: [run(token, past_key_values=cache, use_cache=True).logits])

    return job


def _decoder(width: int, wide: int, layers: int, heads: int, key_heads: int) -> dict[str, int]:
    sizes = {"hidden_size": width, "intermediate_size": wide, "num_hidden_layers": layers}
    return sizes | {"num_attention_heads": heads, "num_key_value_heads": key_heads}


JOBS: dict[str, Callable[[bool], Job]] = {
    "train roberta": _train_roberta,
    "train bart": _train_bart,
    "train llama_lora": _train_llama_lora,
    "train deit3": partial(_train_on_images, "deit3_small_patch16_224", 96, torch.contiguous_format),
    "train pvt_v2": partial(_train_on_images, "pvt_v2_b1", 64, torch.contiguous_format),
    "train convnextv2": partial(_train_on_images, "convnextv2_nano", 64, torch.channels_last),
    "train mobilenetv3": partial(_train_on_images, "mobilenetv3_large_100", 128, torch.channels_last),
    "optimize pythia": _optimize_pythia,
    "infer resnext50": _infer_resnext,
    "infer distilbert_b1": _infer_distilbert,
    "decode qwen2_b1": partial(_decode, "qwen2", 1, _decoder(1536, 8960, 28, 12, 2)),
    "decode tinyllama_b16": partial(_decode, "llama", 16, _decoder(2048, 5632, 22, 32, 4)),
}
