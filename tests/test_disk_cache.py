"""The disk cache stays within its size, and deletes only its own files."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import counting, define, run_python


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NVFUSER_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("NVFUSER_CACHE_BYTES", raising=False)
    return tmp_path


def is_hit(constant):
    """Compile a kernel, or find it on disk. compile_for keeps nothing in memory."""
    x = torch.ones(8)
    with counting() as counts:
        define(lambda ops, x: ops.add(x, constant), [x]).compile_for([x])
    return counts["disk_cache_hits"] == 1


def size_of(folder):
    return sum(entry.stat().st_size for entry in folder.glob("*.kernel"))


def plant(path, size=1, hours_old=48):
    path.write_bytes(bytes(size))
    os.utime(path, (time.time() - 3600 * hours_old,) * 2)
    return path


def test_the_least_recently_used_entry_goes(folder, monkeypatch):
    assert [is_hit(constant) for constant in (11, 12, 13, 11)] == [False, False, False, True]
    limit = size_of(folder) * 5 // 4
    monkeypatch.setenv("NVFUSER_CACHE_BYTES", str(limit))
    assert not is_hit(14)
    assert size_of(folder) <= limit
    assert [is_hit(constant) for constant in (11, 13, 14, 12)] == [True, True, True, False]


def test_a_source_for_debuggers_outlasts_a_small_limit(folder, monkeypatch):
    monkeypatch.setenv("NVFUSER_CACHE_BYTES", "0")
    x = torch.ones(8)
    fd = define(lambda ops, x: ops.add(x, 17), [x], kernel_lineinfo=True)
    assert fd.execute([x], _enable_options=["emulate"])[0].tolist() == [18] * 8
    fd.compile_for([x])
    assert {".cpp", ".so", ".cu"} <= {file.suffix for file in folder.iterdir()}


def test_only_our_files_are_deleted(folder, monkeypatch):
    names = "fusions.json", "mine.kernel", "0123456789abcdeg.kernel", "partial-notes.txt", "partial-a.json"
    kept = [plant(folder / name) for name in names] + [plant(folder / "partial-Recent", hours_old=0)]
    (folder / "00000000000000aa.kernel").mkdir()
    (folder / "00000000000000bb.kernel").symlink_to(kept[0])
    kept += [folder / "00000000000000aa.kernel", folder / "00000000000000bb.kernel", folder / "kernels.usage"]
    plant(folder / "partial-aB3xYz")
    plant(folder / "0123456789abcdef.kernel")
    monkeypatch.setenv("NVFUSER_CACHE_BYTES", "0")
    assert not is_hit(11)
    assert set(folder.iterdir()) == set(kept)


def test_the_folder_is_scanned_only_when_full_or_uncounted(folder):
    is_hit(11)
    stale = plant(folder / "partial-aB3xYz")
    assert [is_hit(11), is_hit(12)] == [True, False]
    assert stale.exists()
    (folder / "kernels.usage").write_text("damaged")
    is_hit(13)
    assert not stale.exists()


def test_the_default_is_one_gibibyte(folder):
    older, newer = folder / f"{1:016x}.kernel", folder / f"{2:016x}.kernel"
    for moment, path in enumerate([older, newer]):
        path.touch()
        os.truncate(path, 2**29)  # sparse
        os.utime(path, (moment, moment))
    is_hit(11)
    assert (older.exists(), newer.exists()) == (False, True)


@pytest.mark.parametrize("value", ["1GB", "-1", "1.5", " 7", "9" * 30])
def test_a_bad_size_is_refused(monkeypatch, value):
    monkeypatch.setenv("NVFUSER_CACHE_BYTES", value)
    with pytest.raises(RuntimeError, match=f"NVFUSER_CACHE_BYTES must be a whole number of bytes.*'{value}'"):
        is_hit(11)


def test_processes_share_the_bound(folder):
    is_hit(11)
    limit = size_of(folder) * 4
    script = "from test_disk_cache import is_hit\nfor constant in range({0}, {0} + 8): is_hit(constant)"
    with ThreadPoolExecutor() as pool:
        runs = list(pool.map(lambda first: run_python(script.format(first), NVFUSER_CACHE_BYTES=str(limit)), (20, 24)))
    assert [(run.returncode, run.stderr) for run in runs] == [(0, "")] * 2
    assert 0 < size_of(folder) <= limit


def test_threads_that_need_one_kernel_at_once_compile_it_once():
    x = torch.ones(8)
    definitions = [define(lambda ops, x: ops.add(ops.erfinv(x), 31), [x]) for _ in range(4)]
    with counting() as counts, ThreadPoolExecutor(4) as pool:
        programs = [*pool.map(lambda fd: fd.compile_for([x]), definitions)]
    assert (counts["nvrtc_compiles"], counts["disk_cache_hits"]) == (1, 3)
    assert len({program.kernels[0].cubin for program in programs}) == 1
