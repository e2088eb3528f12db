"""Builds sinh.cc into a Python extension, and calls it. Without a GPU, its kernel runs on the emulator."""

import importlib
import sys
import tempfile
from pathlib import Path

import torch

import nvfuser

with tempfile.TemporaryDirectory() as folder:
    nvfuser.utils.build_shared([Path(__file__).with_name("sinh.cc")], Path(folder, "fused_sinh.so"))
    sys.path.insert(0, folder)
    fused_sinh = importlib.import_module("fused_sinh")

x = torch.randn(1000, device="cuda" if torch.cuda.is_available() else "cpu")
torch.testing.assert_close(fused_sinh.sinh(x), torch.sinh(x))
# The extension and the package share one library, and so its caches and counts.
print(f"On {x.device.type}, {nvfuser.stats()['kernel_launches']} kernel matches torch's sinh.")
