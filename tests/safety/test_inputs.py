"""Tensors that are not what they seem, and compiles that fail. tests/test_errors.py has the plainer mistakes."""

import os
import pickle
import warnings

import pytest
import torch
from support import DEVICE, assert_equal, define, execute, on_both_evaluators, run_on_reference, sample
from test_updates import define_updates
from torch._subclasses.fake_tensor import FakeTensorMode

import nvfuser
import nvfuser_direct
from nvfuser import DataType, FusionDefinition


def test_an_expanded_lazy_view_stays_expanded():
    row = sample(1, 5, dtype=torch.complex64)
    for lazy in row.expand(6, 5).conj(), torch._neg_view(row.expand(6, 5)):
        assert_equal(execute(define(lambda ops, x: ops.add(x, x), [lazy]), [lazy]), lazy + lazy)


@pytest.mark.parametrize("protocol", [0, pickle.HIGHEST_PROTOCOL])
def test_pickling_is_refused_but_for_enums(protocol):
    for thing in nvfuser.LaunchParams(), nvfuser_direct.Fusion(), define(lambda ops, x: ops.neg(x), [sample(2)]):
        with pytest.raises(TypeError, match="cannot pickle"):
            pickle.dumps(thing, protocol)
    assert pickle.loads(pickle.dumps(DataType.Float, protocol)) == DataType.Float


def test_lazy_conjugate_and_negative_views_are_read_rightly():
    z = sample(6, 5, dtype=torch.complex64)
    for plain, lazy in [(z, z.conj()), (z, torch._neg_view(z.conj())), (z.imag, z.conj().imag)]:
        assert lazy.is_conj() or lazy.is_neg()
        with FusionDefinition() as fd:
            dtype = DataType.ComplexFloat if plain.is_complex() else DataType.Float
            x = fd.define_tensor([-1, -1], dtype=dtype)
            fd.add_output(fd.ops.add(x, 1))
            fd.add_output(fd.ops.permute(x, [1, 0]))
        for given in (plain, lazy):
            assert_equal(execute(fd, [given]), [given + 1, given.T])


def test_a_lazy_view_is_not_written_through_a_copy():
    x = sample(8)
    before = x.clone()
    with pytest.raises(RuntimeError, match=r"input 0.*(lazy|negat)"):
        define_updates(lambda ops, x: ops.add(x, 1), [x]).execute([torch._neg_view(x)])
    assert_equal(x, before)


class Wrapper(torch.Tensor):
    @staticmethod
    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise NotImplementedError(function)


def freed(x):
    x.untyped_storage().resize_(0)  # as FSDP leaves a parameter
    return x


def nested(x):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.nested.nested_tensor(list(x))


NOT_DENSE = {
    "sparse": (lambda x: x.to_sparse(), "sparse_coo"),
    "fake": (lambda x: FakeTensorMode().from_tensor(x), "FakeTensor"),
    "wrapper": (Wrapper, "Wrapper"),
    "nested": (nested, "nested"),
    "freed": (freed, "has none"),
    "freed, with an offset": (lambda x: freed(x.repeat(2, 1)[4:]), "has none"),
    "functional": (torch._to_functional_tensor, "has none"),
    "unsigned": (lambda x: x.to(torch.uint16), "no data type for torch.uint16"),
}


@pytest.mark.parametrize("kind", NOT_DENSE)
def test_a_tensor_without_plain_data_is_refused_by_name(kind):
    make, name = NOT_DENSE[kind]
    x, y = sample(4, 6), sample(4, 6)
    fd = define_updates(lambda ops, x, y: ops.add(x, y), [x, y])
    execute(fd, [x, y])
    before = x.clone()
    with pytest.raises(RuntimeError, match=f"input 1: .*{name}"):
        fd.execute([x, make(y)])
    assert_equal(x, before)


@on_both_evaluators
def test_a_tensor_that_only_stands_for_zeros_is_read_as_zeros(evaluate):
    x = sample(4, 6)
    zeros = torch._efficientzerotensor((5, 6), device="cpu" if evaluate is run_on_reference else DEVICE)[1:]
    assert_equal(evaluate(lambda ops, x, y: [ops.add(x, y), ops.exp(y)], [x, zeros]), [x, torch.ones_like(x)])


@pytest.mark.parametrize("view", [torch.Tensor.detach, torch._neg_view, torch.conj], ids=["plain", "neg", "conj"])
def test_a_storage_that_has_shrunk_is_refused_in_a_warm_call(view):
    x = sample(64, dtype=torch.complex64)
    fd, given = define(lambda ops, x: ops.neg(x), [x]), view(x)
    execute(fd, [given])
    x.untyped_storage().resize_(16)
    try:
        with pytest.raises(RuntimeError, match=r"input 0: .* need 512 bytes, but its storage has been cut to 16"):
            fd.execute([given])
    finally:
        x.untyped_storage().resize_(512)  # before pytest prints it


@on_both_evaluators
@pytest.mark.parametrize(("kept", "left"), [(96 + 91, 91), (40, 0)])
def test_a_storage_that_has_shrunk_is_refused_in_a_first_call(evaluate, kept, left):
    def body(ops, x):
        return ops.add(x, 8120 + left)

    x = sample(8, 6).to("cpu" if evaluate is run_on_reference else DEVICE)[4:, :5]
    x.untyped_storage().resize_(kept)
    try:
        evaluate(body, [x])
    except RuntimeError as error:
        message = str(error)
    else:
        message = "it ran"
    x.untyped_storage().resize_(96 + 92)  # before pytest prints it
    assert message == f"input 0: sizes [4, 5] with strides [6, 1] need 92 bytes, but its storage has been cut to {left}"
    assert_equal(evaluate(body, [x.zero_()]), x + 8120 + left)


def test_a_tensor_inside_vmap_is_refused():
    x = sample(4, 6)
    fd = define(lambda ops, x: ops.neg(x), [x[0]])
    with pytest.raises(RuntimeError, match="input 0: "):
        torch.vmap(lambda row: fd.execute([row])[0])(x)


@pytest.mark.parametrize("module", [nvfuser, nvfuser_direct], ids=lambda module: module.__name__)
def test_a_failed_compile_gives_its_message_and_a_script(module, tmp_path, monkeypatch):
    compiler = tmp_path / "compiler"
    compiler.write_text("#!/bin/sh\necho 'out of tape' >&2\nexit 1\n")
    compiler.chmod(0o700)
    x = torch.ones(5, 7)[:, 1:]
    constant = 8101 + (module is nvfuser)
    with module.FusionDefinition() as fd:
        fd.add_output(fd.ops.add(fd.from_pytorch(x), constant))
    monkeypatch.setenv("NVFUSER_ENABLE", "emulate")
    with monkeypatch.context() as patch:
        patch.setenv("CXX", str(compiler))
        with pytest.raises(RuntimeError, match=r"(?s)out of tape.*__global__") as failure:
            fd.execute([x])
        script = str(failure.value).partition("without any schedule of yours:")[2]
        assert "as_strided((5, 6), (7, 1), 1)" in script
        with pytest.raises(RuntimeError, match="out of tape"):
            exec(script, {})
    assert_equal(fd.execute([x]), x + constant)


def compiled_for_architecture(number):
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.neg(fd.define_tensor([-1])))
    target = nvfuser._C.Target("sm_90")
    target.architecture = number
    return fd._executor.compile_for([torch.ones(3)], target).kernels[0]


def test_an_architecture_that_nvrtc_does_not_know_gets_the_nearest_that_it_does():
    assert compiled_for_architecture(99).cubin == compiled_for_architecture(90).cubin
    assert b".target sm_1" in compiled_for_architecture(990).cubin  # PTX, for the driver to compile
    with pytest.raises(RuntimeError, match=r"NVRTC .* compiles for sm_\d+ and later, but this GPU is sm_11"):
        compiled_for_architecture(11)


def test_names_and_paths_reach_no_source_and_no_shell(tmp_path, monkeypatch):
    folder = tmp_path / "a b;touch ran;$(touch ran)'\"*"
    folder.mkdir()
    monkeypatch.chdir(tmp_path)
    for variable in ("NVFUSER_CACHE_DIR", "TMPDIR"):
        monkeypatch.setenv(variable, str(folder))

    def definition(self):
        self.add_output(self.ops.add(self.define_tensor([-1]), 8111))

    fd = type("planted */ #error", (FusionDefinition,), {"definition": definition})()
    x = sample(8)
    assert_equal(execute(fd, [x]), x + 8111)
    assert "planted" not in fd.last_cuda_code(intrinsic_code=True)
    assert len(list(folder.glob("*.kernel"))) == 1
    assert os.listdir(tmp_path) == [folder.name]
