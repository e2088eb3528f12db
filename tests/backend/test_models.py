"""Whole models in float32, against eager."""

import copy

import pytest
import torch
import transformers
from hub import DECODER, pretrained
from support import DEVICE, assert_close, counting, sample

import nvfuser

from .comparing import compiled, left_to_torch

WORDS = 101
ENCODER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}


def text():
    ids = torch.randint(WORDS, (2, 12), device=DEVICE)
    mask = torch.arange(12, device=DEVICE) < torch.tensor([[12], [9]], device=DEVICE)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def images():
    return {"pixel_values": sample(4, 3, 32, 32), "labels": torch.tensor([0, 1, 1, 0], device=DEVICE)}


MODELS = {
    "GPT2LMHeadModel": (text, {"n_embd": 32, "n_layer": 2, "n_head": 4, "bos_token_id": 0, "eos_token_id": 0}),
    "LlamaForCausalLM": (text, ENCODER | {"num_key_value_heads": 2}),
    "BertForMaskedLM": (text, ENCODER),
    "T5ForConditionalGeneration": (
        text,
        {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "decoder_start_token_id": 0},
    ),
    "ViTForImageClassification": (images, ENCODER | {"image_size": 32, "patch_size": 8}),
    "ResNetForImageClassification": (images, {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 2]}),
}


@pytest.mark.parametrize("name", MODELS)
def test_loss_and_gradients(name):
    make_batch, settings = MODELS[name]
    kind = getattr(transformers, name)
    ours = kind(kind.config_class(vocab_size=WORDS, use_cache=False, **settings)).to(DEVICE)
    ours.train("ResNet" in name)  # the others would drop out at random
    theirs, batch = copy.deepcopy(ours), make_batch()
    expected = theirs(**batch).loss
    expected.backward()
    with nvfuser.report() as report, counting() as counts:
        loss = compiled(ours)(**batch).loss
        loss.backward()
    assert_close(loss, expected)
    assert_close(*([each.grad for each in model.parameters()] for model in (ours, theirs)), rtol=1e-3, atol=2e-5)
    assert_close(list(ours.buffers()), list(theirs.buffers()))
    assert counts["kernel_launches"] > 20
    assert not any(word in op for op in left_to_torch(report) for word in ("norm", "softmax", "loss", "elu")), report


def test_a_pretrained_model_writes_the_same_text_from_a_static_cache():
    tokenizer, model = pretrained(DECODER)
    prompt = tokenizer("A compiler is a program that", return_tensors="pt").to(DEVICE)
    settings = {"max_new_tokens": 12, "do_sample": False, "cache_implementation": "static"}
    expected = model.generate(**prompt, **settings, disable_compile=True)
    config = transformers.CompileConfig(backend="nvfuser", fullgraph=True)
    config._compile_all_devices = True
    with nvfuser.report() as report:
        written = model.generate(**prompt, **settings, compile_config=config)
    assert tokenizer.decode(written[0]) == tokenizer.decode(expected[0])
    assert [graph.kind for graph in report.graphs] == ["inference"]


def test_a_pretrained_model_writes_the_same_text():
    tokenizer, model = pretrained("distilbert/distilgpt2")
    prompt = tokenizer("A compiler is a program that", return_tensors="pt").to(DEVICE)
    expected = model.generate(**prompt, max_new_tokens=12, do_sample=False)
    model.forward = compiled(model.forward, dynamic=True)
    with counting() as counts:
        written = model.generate(**prompt, max_new_tokens=12, do_sample=False)
    assert tokenizer.decode(written[0]) == tokenizer.decode(expected[0])
    assert counts["kernel_launches"] > 12 * 20
