"""The pretrained models that tests download."""

import pytest
import torch
from support import DEVICE

DECODER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pretrained(name):
    """Its tokenizer, and the language model in float32. Without the hub, the test is skipped."""
    import transformers

    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        return tokenizer, transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE)
    except OSError as error:
        pytest.skip(f"the model could not be downloaded: {error}")
