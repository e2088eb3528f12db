"""`nvfuser.utils.build_shared`, beyond what the example shows."""

import shutil

import pytest
import torch

from nvfuser.utils import build_shared

# Python's own interface compiles far sooner than torch's.
MODULE = """
#include <Python.h>
long answer();
#define INIT_OF(name) JOINED(PyInit_, name)
#define JOINED(a, b) a##b
PyMODINIT_FUNC INIT_OF(TORCH_EXTENSION_NAME)() {
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "answers", nullptr, -1};
  PyObject* module = PyModule_Create(&definition);
  PyModule_AddIntConstant(module, "answer", answer());
  return module;
}
"""
ON_HOST = """
#include <type.h>
long answer() { return nvfuser::dataTypeSize(nvfuser::DataType::Double); }
"""
ON_DEVICE = """
#include <nvfuser/runtime/executor.h>
__device__ long on_device;
__global__ void store(long value) { on_device = value; }
long answer() {
  long value = 0;
  store<<<1, 1>>>(nvfuser::dataTypeSize(nvfuser::DataType::Double));
  cudaMemcpyFromSymbol(&value, on_device, sizeof value);
  return value;
}
"""


def build_and_import(user, suffix, answer, mode):
    (user.folder / "part.cc").write_text(MODULE)
    (user.folder / f"part{suffix}").write_text(answer)
    user.python("-c", f"import nvfuser; nvfuser.utils.build_shared(['part.cc', 'part{suffix}'], 'answers', {mode!r})")
    # Nothing is imported first, so the run paths must find every library.
    assert user.python("-c", "import answers; print(answers.answer)") == "8\n"
    return user.folder / "answers.so"


@pytest.mark.parametrize("mode", ["release", "debug"])
def test_host_sources(user, mode):
    extension = build_and_import(user, ".cpp", ON_HOST, mode)
    assert (b".debug_info" in extension.read_bytes()) == (mode == "debug")
    assert sorted(path.name for path in user.folder.iterdir()) == ["answers.so", "part.cc", "part.cpp"]


@pytest.mark.gpu
@pytest.mark.skipif(not (shutil.which("nvcc") and shutil.which("cuobjdump")), reason="needs a CUDA toolkit")
@pytest.mark.parametrize("mode", ["release", "debug"])
def test_device_sources(user, mode):
    extension = build_and_import(user, ".cu", ON_DEVICE, mode)
    assert (".debug_info" in user.run("cuobjdump", "--dump-elf", extension)) == (mode == "debug")


@pytest.mark.parametrize(
    ("sources", "target", "mode", "error", "message"),
    [
        (["a.cc"], "module", "fast", ValueError, "mode must be 'release' or 'debug', but got 'fast'"),
        ("a.cc", "module", "release", TypeError, "src_files must be a list of paths"),
        ([], "module", "release", ValueError, "at least one source file"),
        (["a.h"], "module", "release", ValueError, "expected files that end in .cc, .cpp, .cu"),
        (["b.cc"], "module", "release", FileNotFoundError, "there is no file .*b.cc"),
        (["a.cc"], "my-module.so", "release", ValueError, "target must be a module's name"),
        (["a.cc"], "module.a", "release", ValueError, "target must be a module's name"),
    ],
)
def test_bad_arguments(tmp_path, monkeypatch, sources, target, mode, error, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.cc").touch()
    with pytest.raises(error, match=message):
        build_shared(sources, target, mode)


def test_device_sources_need_a_cuda_torch(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    (tmp_path / "a.cu").touch()
    with pytest.raises(RuntimeError, match="needs a CUDA build of torch"):
        build_shared([tmp_path / "a.cu"], tmp_path / "module")
