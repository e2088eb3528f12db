"""Kernels that are built in one place and used in another: packs, torch's artifacts, and another user's cache."""

import io
import json
import os
import random
import stat
import subprocess
import zipfile

import pytest
import torch
from support import DEVICE, assert_close, counting, define, run_python, sample

import nvfuser
from nvfuser import _C, MissingKernelError
from nvfuser._runtime import kernel_packs


def forget():
    """As in a new process. Tests still need fusions of their own, since equal ones share their launch plans."""
    _C.forget_packs()
    _C.forget_kernels(-1 if DEVICE == "cpu" else 0)


@pytest.fixture(autouse=True)
def _a_machine_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv("NVFUSER_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "torch"))
    forget()
    yield
    forget()


@pytest.fixture
def go_to_server(tmp_path, monkeypatch):
    def go():
        forget()
        monkeypatch.setenv("NVFUSER_CACHE_DIR", str(tmp_path / "server"))
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "server's torch"))
        monkeypatch.setenv("NVFUSER_DISABLE", "compile")

    return go


def cubin(constant=1, target="H100", op="add", dtype=torch.float32, offset=0):
    x = torch.empty(4096 + offset, device="meta", dtype=dtype)[offset:]
    return define(lambda ops, x: getattr(ops, op)(x, constant), [x]).compile_for([x], target=target).kernels[0].cubin


def on_new_executor(fd, inputs, **options):
    settings = _C.Options()
    for name, value in options.items():
        setattr(settings, name, value)
    return _C.Executor(fd._fusion, settings).execute(inputs, None)


@pytest.fixture
def pack(tmp_path):
    cubin()
    path = tmp_path / "model.kernels"
    assert nvfuser.save_kernels(path) == 1
    return path


def test_a_pack_has_kernels_that_were_compiled_and_ones_that_were_found(tmp_path, go_to_server):
    found = cubin(1)
    forget()
    with counting() as counts:
        expected = [cubin(1), cubin(2), cubin(1, "A100")]
    assert (counts["disk_cache_hits"], counts["nvrtc_compiles"]) == (1, 2)
    assert nvfuser.save_kernels(tmp_path / "pack") == 3
    go_to_server()
    assert nvfuser.load_kernels(tmp_path / "pack") == 3
    assert [cubin(1), cubin(2), cubin(1, "A100")] == expected
    assert len({found, *expected}) == 3


def test_a_pack_carries_the_tuners_choices_and_a_server_tunes_nothing(tmp_path, go_to_server, caplog):
    x = sample(1000)
    fd = define(lambda ops, x: ops.add(x, 31), [x])
    with counting() as counts:
        on_new_executor(fd, [x], autotune=True)
    assert counts["tuning_trials"] > 0
    on_new_executor(fd, [x[:400]])
    nvfuser.save_kernels(tmp_path / "pack")
    go_to_server()
    nvfuser.load_kernels(tmp_path / "pack")
    with counting() as counts:
        assert_close(on_new_executor(fd, [x], autotune=True), x + 31)
        assert "not tuned" not in caplog.text
        assert_close(on_new_executor(fd, [x[:400]], autotune=True), x[:400] + 31)
    assert counts["tuning_trials"] == 0
    assert "not tuned for these inputs, because its candidates cannot be compiled" in caplog.text


def test_a_general_kernel_in_a_pack_serves_lengths_in_any_order(tmp_path, go_to_server):
    fd = define(lambda ops, x: ops.sum(ops.add(x, 32), [1]), [sample(4, 100)])
    for length in range(100, 132, 4):
        fd.execute([sample(4, length)])
    nvfuser.save_kernels(tmp_path / "pack")
    go_to_server()
    nvfuser.load_kernels(tmp_path / "pack")
    for x in sample(4, 124), sample(4, 100):
        assert_close(on_new_executor(fd, [x]), (x + 32).sum(1))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ({"target": "A100"}, r"nvfuser_\w*add for sm_80 .*has kernels only for sm_90; .*108 SMs"),
        ({"op": "mul"}, r"nvfuser_\w*mul for sm_90 .*has no kernel of this name"),
        ({"constant": 5}, r"has 1 kernel of this name.*the nearest has `[^`]*1[^`]*` where this call needs `[^`]*5"),
        ({"offset": 1}, r"of this name.*Float\[4096\] with strides \[1\] aligned to 4 bytes"),
    ],
    ids=["gpu", "ops", "constant", "alignment"],
)
def test_a_miss_names_the_kernel_and_the_cause(pack, go_to_server, call, cause):
    go_to_server()
    with pytest.raises(MissingKernelError, match=r"(?s)NVFUSER_DISABLE has `compile`.*No kernel pack is loaded"):
        cubin()
    nvfuser.load_kernels(pack)
    with counting() as counts, pytest.raises(MissingKernelError, match=f"(?s){cause}"):
        cubin(**call)
    assert counts["nvrtc_compiles"] == 0


def rezipped(content, change):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(files.pop("nvfuser_kernels.json"))
    change(manifest, files)
    with zipfile.ZipFile(result := io.BytesIO(), "w") as archive:
        for name, entry in {"nvfuser_kernels.json": json.dumps(manifest), **files}.items():
            archive.writestr(name, entry)
    return result.getvalue()


def test_a_miss_names_the_versions_that_differ(pack, go_to_server):
    pack.write_bytes(rezipped(pack.read_bytes(), lambda manifest, _: manifest["versions"].update(torch="2.1")))
    go_to_server()
    nvfuser.load_kernels(pack)
    assert cubin()
    with pytest.raises(MissingKernelError, match=r"built with torch 2\.1, but this is torch 2\.1\d"):
        cubin(2)


def with_another_cubin(_manifest, files):
    files.update({name: entry[:-1] + b"!" for name, entry in files.items()})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: b"", "it is empty"),
        (lambda content: content[:-100], "damaged or cut short"),
        (lambda content: content.replace(b"\n", b"\r\n") + b"\r\n" * 40_000, "damaged or cut short"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (lambda content: b"<html>404</html>", "not a kernel pack"),
        (lambda content: b"PK\x05\x06" + bytes(18), "a zip archive, but not a kernel pack"),
        (lambda content: rezipped(content, lambda manifest, _: manifest.update(format=2)), "has format 2"),
        (lambda content: rezipped(content, lambda _, files: files.clear()), "damaged"),
        (lambda content: rezipped(content, lambda m, _: m["targets"][0].update(sm_count=0)), "sm_count is 0"),
        (lambda content: rezipped(content, with_another_cubin), r"its entry \w+\.kernel is damaged"),
    ],
)
def test_a_bad_file_is_refused_by_name(pack, damage, message):
    pack.write_bytes(damage(pack.read_bytes()))
    with pytest.raises(RuntimeError, match=f"cannot load kernels from {pack}: .*{message}"):
        nvfuser.load_kernels(pack)


def test_a_changed_byte_is_refused_or_changes_nothing(pack, go_to_server):
    right, original, chance, refusals = cubin(), pack.read_bytes(), random.Random(0), 0
    go_to_server()
    for at in [*range(100), *chance.sample(range(len(original)), 100), *range(len(original) - 160, len(original))]:
        pack.write_bytes(original[:at] + bytes([original[at] ^ 1 << chance.randrange(8)]) + original[at + 1 :])
        _C.forget_packs()
        try:
            nvfuser.load_kernels(pack)
        except RuntimeError as error:
            assert str(error).startswith("cannot load kernels from")  # noqa: PT017
            refusals += 1
        else:
            assert cubin() == right
    assert refusals > 150


def test_a_pack_is_an_ordinary_file_whose_bytes_repeat(pack, tmp_path, monkeypatch, go_to_server):
    monkeypatch.setenv("HOME", str(tmp_path))
    nvfuser.save_kernels(name := os.fsdecode(b"~/a pack: \xff"))
    (tmp_path / "plain").touch()
    assert (tmp_path / name[2:]).read_bytes() == pack.read_bytes()
    assert pack.stat().st_mode == (tmp_path / "plain").stat().st_mode
    with pytest.raises(FileNotFoundError):
        nvfuser.save_kernels(tmp_path / "no folder" / "pack")
    go_to_server()
    with pytest.raises(RuntimeError, match="has used no kernel yet"):
        nvfuser.save_kernels(pack)
    for names in str(tmp_path / name[2:]), f"{pack}:~/model.kernels:":
        forget()
        monkeypatch.setenv("NVFUSER_KERNELS", names)
        kernel_packs.load_as_the_environment_asks()
        assert cubin()
    monkeypatch.setenv("NVFUSER_KERNELS", "absent")
    with pytest.raises(RuntimeError, match=r"NVFUSER_KERNELS: .*No such file.*absent"):
        kernel_packs.load_as_the_environment_asks()


def test_torchs_artifacts_carry_kernels_even_when_saved_twice(go_to_server):
    with torch.compiler._cache.CacheArtifactManager.with_fresh_cache():
        first = cubin(1)
        torch.compiler.save_cache_artifacts()
        second = cubin(2)
        artifacts, _ = torch.compiler.save_cache_artifacts()
    go_to_server()
    with pytest.raises(MissingKernelError):
        cubin(1)
    torch.compiler.load_cache_artifacts(artifacts)
    assert [cubin(1), cubin(2)] == [first, second]


def without_nvrtc(folder):
    """The variables of a process in which nvfuser cannot open NVRTC, though torch may."""
    (folder / "hide.c").write_text("""
        #define _GNU_SOURCE
        #include <dlfcn.h>
        #include <string.h>
        void* dlopen(const char* name, int flags) {
          void* (*real)(const char*, int) = dlsym(RTLD_NEXT, "dlopen");
          static __thread Dl_info caller;
          dladdr(__builtin_return_address(0), &caller);
          int is_hidden = name && strstr(name, "libnvrtc") && strstr(caller.dli_fname, "libnvfuser");
          return real(is_hidden ? "/none" : name, flags);
        }
    """)
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", "hide.c", "-o", "hide.so", "-ldl"], cwd=folder, check=True)
    return {"LD_PRELOAD": f"{os.environ.get('LD_PRELOAD', '')} {folder}/hide.so"}


def test_a_server_without_nvrtc_takes_a_pack_a_cache_and_artifacts_loaded_before_the_import(tmp_path):
    cubin(1)
    nvfuser.save_kernels(tmp_path / "pack")
    forget()
    with torch.compiler._cache.CacheArtifactManager.with_fresh_cache():
        cubin(2)
        (tmp_path / "artifacts").write_bytes(torch.compiler.save_cache_artifacts()[0])
    _C.clear_cache()
    cubin(3)
    finished = run_python(
        f"""
        import pathlib, sys, torch
        assert torch.compiler.load_cache_artifacts(pathlib.Path("{tmp_path}/artifacts").read_bytes())
        assert "nvfuser" not in sys.modules
        from test_kernel_packs import cubin, nvfuser
        print([len(cubin(constant)) > 0 for constant in (1, 2, 3)], nvfuser.stats()["nvrtc_compiles"])
        cubin(4)
        """,
        NVFUSER_KERNELS=str(tmp_path / "pack"),
        **without_nvrtc(tmp_path),
    )
    assert finished.stdout == "[True, True, True] 0\n", finished.stderr
    assert "was not built beforehand, and cannot be compiled: NVRTC was not found" in finished.stderr


@pytest.fixture
def baked(tmp_path, monkeypatch):
    """A cache that another user has filled and made read-only."""
    if os.geteuid() != 0:
        pytest.skip("only root can give a file away")
    cubin()
    folder = tmp_path / "cache"
    for each in (*folder.iterdir(), folder):
        os.chown(each, 12345, -1)
        each.chmod(0o555)
    monkeypatch.setenv("NVFUSER_DISABLE", "compile")
    return folder


def test_another_users_read_only_cache_is_used(baked):
    assert cubin()


def test_a_cache_that_a_stranger_could_have_planted_is_not(baked, monkeypatch):
    def refused(cause):
        return pytest.raises(MissingKernelError, match=cause)

    (entry,) = baked.glob("*.kernel")
    for path, mode, cause in [
        (baked, 0o755, "is not read: it is another user's, and it is not read-only"),
        (baked, 0o557, "it is not read-only"),
        (baked.parent, 0o1777, f"other users can write to {baked.parent}"),
        (baked.parent.parent, 0o777, f"other users can write to {baked.parent.parent}"),
        (entry, 0o666, "does not have it"),
    ]:
        before = stat.S_IMODE(path.stat().st_mode)
        path.chmod(mode)
        try:
            with refused(cause):
                cubin()
        finally:
            path.chmod(before)
    assert cubin()
    os.chown(entry, 54321, -1)
    with refused("does not have it"):
        cubin()
    os.chown(entry, 12345, -1)
    baked.rename(baked.with_name("nvfuser"))
    monkeypatch.delenv("NVFUSER_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(baked.parent))
    with refused("NVFUSER_CACHE_DIR does not name it"):
        cubin()
