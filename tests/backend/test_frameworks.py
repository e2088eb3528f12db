"""The recipes of docs/frameworks.md, against eager."""

import copy
import os
from contextlib import contextmanager
from unittest import mock

import accelerate
import diffusers
import lightning
import peft
import pytest
import torch
import transformers
from support import DEVICE, assert_close, assert_equal, counting
from torch import nn
from torch.utils.data import DataLoader

import nvfuser

WORDS = 64
TRAINING = {"forward", "backward"}
TOLERANCES = {"rtol": 1e-3, "atol": 2e-5}


def forget_accelerates_settings():
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


def turn_off_tf32():
    """Accelerate turns it on for a compiled model, but not for the eager one."""
    torch.backends.cuda.matmul.allow_tf32 = False


@pytest.fixture(autouse=True)
def _nothing_left_behind(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("transformers.training_args.enable_tf32", lambda _: None)
    with mock.patch.dict(os.environ):
        yield
    forget_accelerates_settings()


@contextmanager
def running_kernels(kinds):
    """Check that the block runs fusions in these kinds of graph, and launches generated kernels."""
    with nvfuser.report() as report, counting() as counts:
        yield report
    assert {graph.kind for graph in report.graphs if graph.fusions} >= kinds, report
    assert counts["kernel_launches"] > 0


def assert_trained_alike(ours, theirs, start):
    """Compare what training added to the weights, since a wrong step could hide beside the weights themselves."""
    steps = [
        [new.cpu() - old for new, old in zip(model.parameters(), start.parameters(), strict=True)]
        for model in (ours, theirs)
    ]
    assert max(step.abs().max() for step in steps[1]) > 100 * TOLERANCES["atol"]
    assert_close(*steps, **TOLERANCES)


def with_copies(model):
    return model, copy.deepcopy(model), copy.deepcopy(model)


def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=WORDS, initializer_range=0.2, eos_token_id=None, **sizes)
    return transformers.LlamaForCausalLM(config)


class Perceptron(nn.Module):
    """`Module.compile` has no effect on torch's own classes, such as `Sequential`."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        return self.down(nn.functional.gelu(self.up(x)))


def points():
    return DataLoader(torch.randn(16, 8), batch_size=4)


def losses_of_trainer(model, **settings):
    texts = torch.randint(WORDS, (6, 8), generator=torch.Generator().manual_seed(0))
    settings |= {"max_steps": 3, "per_device_train_batch_size": 2, "optim": "sgd", "learning_rate": 0.5}
    arguments = transformers.TrainingArguments("output", logging_steps=1, use_cpu=DEVICE == "cpu", **settings)
    arguments._n_gpu = min(arguments.n_gpu, 1)  # with more, Trainer would use DataParallel
    trainer = transformers.Trainer(model, arguments, train_dataset=[{"input_ids": x, "labels": x} for x in texts])
    turn_off_tf32()
    trainer.train()
    return torch.tensor([entry["loss"] for entry in trainer.state.log_history[:3]])


@pytest.mark.parametrize("by_name", [False, True], ids=["model.compile", "torch_compile_backend"])
def test_trainer(by_name):
    start, ours, theirs = with_copies(llama())
    expected = losses_of_trainer(theirs)
    if not by_name:
        ours.compile(backend="nvfuser")
    with running_kernels(TRAINING) as report:
        losses = losses_of_trainer(ours, torch_compile_backend="nvprims_nvfuser" if by_name else None)
    assert len(report.graphs) == 2, report
    assert_close(losses, expected, **TOLERANCES)
    assert_trained_alike(ours, theirs, start)
    assert_equal([*type(ours).from_pretrained("output/checkpoint-3").parameters()], [*ours.parameters()])


def test_lora_with_activation_checkpointing():
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    start, ours, theirs = with_copies(peft.get_peft_model(llama(), config))
    expected = losses_of_trainer(theirs, gradient_checkpointing=True)
    ours.compile(backend="nvfuser")
    with (
        torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True),
        running_kernels(TRAINING) as report,
    ):
        losses = losses_of_trainer(ours, gradient_checkpointing=True)
    # Without that setting, the checkpointed layer runs in eager, and only the ops around it are compiled.
    assert any("sigmoid" in op or "silu" in op for graph in report.graphs for op in graph.fused), report
    assert_close(losses, expected, **TOLERANCES)
    assert_trained_alike(ours, theirs, start)


def test_generate():
    model = llama().to(DEVICE).eval()
    prompt = torch.tensor([[0, 0, 5, 17], [9, 42, 3, 11]], device=DEVICE)
    settings = {"attention_mask": prompt.ne(0).long(), "max_new_tokens": 6, "cache_implementation": "static"}
    settings |= {"return_dict_in_generate": True, "output_logits": True}
    expected = model.generate(prompt, **settings, disable_compile=True)
    config = transformers.CompileConfig(backend="nvfuser", fullgraph=True)
    config._compile_all_devices = True
    with running_kernels({"inference"}):
        written = model.generate(prompt, **settings, compile_config=config)
    assert_equal(written.sequences, expected.sequences)
    assert_close(list(written.logits), list(expected.logits), **TOLERANCES)


def train_by_accelerate(model, loader, **settings):
    forget_accelerates_settings()
    plugin = accelerate.utils.TorchDynamoPlugin(**settings)
    accelerator = accelerate.Accelerator(cpu=DEVICE == "cpu", dynamo_plugin=plugin, gradient_accumulation_steps=2)
    turn_off_tf32()
    model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.5), loader)
    for x in loader:
        with accelerator.accumulate(model):
            accelerator.backward(nn.functional.mse_loss(model(x), x))
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.parametrize(
    "settings", [{}, {"mode": "reduce-overhead", "dynamic": True, "fullgraph": True}], ids=["plain", "with settings"]
)
def test_accelerate(settings):
    (start, ours, theirs), loader = with_copies(Perceptron()), points()
    train_by_accelerate(theirs, loader, backend="no")
    with running_kernels(TRAINING):
        train_by_accelerate(ours, loader, backend="nvprims_nvfuser", **settings)
    assert_trained_alike(ours, theirs, start)


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [({"mode": "quick"}, "mode must be one of"), ({"options": {"fmaa": False}}, "no option 'fmaa'")],
)
def test_accelerates_settings_reach_the_backend(settings, complaint):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=complaint):
        train_by_accelerate(Perceptron(), points(), backend="nvprims_nvfuser", **settings)


class Learner(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Perceptron()

    def training_step(self, x):
        loss = nn.functional.mse_loss(self.model(x), x)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


def last_loss_of_lightning(learner, loader):
    trainer = lightning.Trainer(accelerator=DEVICE, devices=1, max_epochs=1, logger=False, enable_progress_bar=False)
    trainer.fit(learner, loader)
    return trainer.callback_metrics["loss"]


def test_lightning():
    (start, ours, theirs), loader = with_copies(Learner()), points()
    expected = last_loss_of_lightning(theirs, loader)
    ours.model.compile(backend="nvfuser")
    with running_kernels(TRAINING):
        loss = last_loss_of_lightning(ours, loader)
    assert_close(loss, expected, **TOLERANCES)
    assert_trained_alike(ours, theirs, start)


def test_diffusers():
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "layers_per_block": 1}
    unet = diffusers.UNet2DModel(sample_size=4, block_out_channels=[8], norm_num_groups=2, **blocks)
    pipeline = diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler()).to(DEVICE)

    def draw():
        return pipeline(num_inference_steps=3, generator=torch.Generator().manual_seed(0), output_type="np").images

    expected = draw()
    pipeline.unet.compile(backend="nvfuser", fullgraph=True)
    with running_kernels({"inference"}) as report:
        images = draw()
    assert len(report.graphs) == 1, report
    assert_close(torch.from_numpy(images), torch.from_numpy(expected), rtol=0, atol=1e-3)
