"""Kernels are reused across calls, definitions and processes, and `stats` says so."""

import itertools
import json

import pytest
import torch
from support import DEVICE, assert_equal, counting, define, execute, run, run_python, sample

import nvfuser

COMPILES = "nvrtc_compiles" if DEVICE == "cuda" else "emulator_compiles"

_unused_constants = itertools.count(987_001)


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NVFUSER_CACHE_DIR", str(tmp_path))
    return tmp_path


@pytest.fixture
def constant():
    """A number that makes a kernel's text new to this process."""
    return next(_unused_constants)


def test_stats_has_the_documented_counts():
    assert set(nvfuser.stats()) >= {"kernel_launches", "library_calls", "nvrtc_compiles", "disk_cache_hits"}


def test_a_kernel_is_compiled_once_for_equal_definitions(constant):
    x = sample(64)
    with counting() as counts:
        for _ in range(3):
            assert_equal(run(lambda ops, x: ops.add(x, constant), [x]), x + constant)
    assert {name: count for name, count in counts.items() if count} == {"kernel_launches": 3, COMPILES: 1}


def test_new_sizes_and_scalars_reuse_the_kernel(constant):
    fd = define(lambda ops, x, k: ops.sum(ops.mul(ops.add(x, constant), k), [1]), [sample(2, 2, dtype=torch.int64), 1])
    with counting() as counts:
        for rows, factor in [(65, 2), (65, -3), (67, 4), (101, 5)]:
            x = sample(rows, 96, dtype=torch.int64)
            assert_equal(execute(fd, [x, factor]), ((x + constant) * factor).sum(1))
    assert counts[COMPILES] == 1


def test_a_new_scalar_is_not_planned_for_again():
    x = sample(8)
    fd = define(lambda ops, x, k: ops.mul(x, k), [x, 1.0])
    execute(fd, [x, 1.0])
    program = fd._executor.last_program()
    assert_equal(execute(fd, [x, 0.25]), x / 4)
    assert fd._executor.last_program() is program


def test_a_new_process_finds_the_kernel_on_disk(cache_folder, constant):
    run(lambda ops, x: ops.add(x, constant), [sample(8)])
    finished = run_python(f"""
        import json, nvfuser
        from support import assert_equal, run, sample
        x = sample(8)
        assert_equal(run(lambda ops, x: ops.add(x, {constant}), [x]), x + {constant})
        print(json.dumps(nvfuser.stats()))
    """)
    assert finished.returncode == 0, finished.stderr
    counts = json.loads(finished.stdout)
    assert (counts["disk_cache_hits"], counts[COMPILES]) == (1, 0)


def compile_afresh(target="sm_90"):
    """Return a kernel, and whether it came from disk. compile_for keeps nothing in memory."""
    x = torch.ones(8)
    with counting() as counts:
        (kernel,) = define(lambda ops, x: ops.neg(x), [x]).compile_for([x], target).kernels
    assert counts["disk_cache_hits"] + counts["nvrtc_compiles"] == 1
    return kernel, counts["disk_cache_hits"] == 1


DAMAGE = {
    "emptied": lambda entry: b"",
    "truncated": lambda entry: entry[:-100],
    "one_bit_flipped": lambda entry: entry[:-100] + bytes([entry[-100] ^ 1]) + entry[-99:],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_a_miss_and_is_replaced(cache_folder, damage):
    original, _ = compile_afresh()
    (entry,) = cache_folder.glob("*.kernel")
    entry.write_bytes(DAMAGE[damage](entry.read_bytes()))
    for should_hit in (False, True):
        kernel, is_hit = compile_afresh()
        assert is_hit == should_hit
        assert (kernel.cubin, kernel.registers) == (original.cubin, original.registers)


def test_targets_do_not_share_entries(cache_folder):
    assert [compile_afresh(target)[1] for target in ("sm_80", "sm_90", "sm_80")] == [False, False, True]


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("NVFUSER_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert [compile_afresh()[1] for _ in range(2)] == [False, False]
