"""Stands in for the emulator's compiler: `faulty_compiler.py FAULT COMPILER...` damages the kernel, then compiles."""

import os
import re
import sys

FAULTS = {
    "dropped_tail_element": (r"(column[^&)\n]* < extent\d+)", r"\1 - 1"),
    "missing_barrier": (r"block_sync\(\);", ""),
    "wrong_identity": (r"(acc_\d+\[\w+\] = )\(?-infinity\)?;", r"\g<1>0;"),
}
#: These may lie in the device library too, and each must be found exactly once.
MATMUL_FAULTS = {
    "missing_fence": (r"queue_0->fence\(\);", ""),
    "early_release": (r"(queue_0->wait_for_all_but)<1>", r"\1<2>"),
    "sums_not_waited_for": (r"queue_0->wait_for_all_but<0>\(\);", ""),
    "wrong_swizzle_in_descriptor": (r"1ULL << 62", "2ULL << 62"),
    "wrong_swizzle_in_staged_tile": (r"\^ lane % 8\) \* 8", "^ lane % 4) * 8"),
    "leaves_its_cluster_early": (r"cluster_\w+\(\);\s*cluster_wait\(\);(\s*}\s*HOST_ENTRY)", r"\1"),
    "too_many_registers": (r"set_registers<168, 232>", "set_registers<168, 240>"),
}
#: Each must be found in the kernel itself.
TILE_FAULTS = {
    "no_proxy_fence": (r"fence_async_proxy\(\);", ""),
    "no_barrier_before_store": (r"(fence_async_proxy\(\);\s*)role_sync<128>\(\);", r"\1"),
    "store_not_drained": (r"stores_0->wait_for_all_but<0>\(\);(\s*role_sync)", r"\1"),
    "leaves_before_store": (r"stores_0->wait_for_all_but<0>\(\);(\s*} else)", r"\1"),
    "load_not_waited_for": (r"wait_for_phase\(&full_1.*", ""),
    "slot_not_waited_for": (r"wait_for_phase\(&empty_.*", ""),
    "barrier_with_loaders": (r"role_sync<128>", "block_sync"),
}


def command_with(fault):
    """The value of CXX that plants it."""
    return f"{sys.executable} -S {__file__} {fault} {os.environ.get('CXX') or 'c++'}"


def damaged(text, fault):
    if fault in MATMUL_FAULTS:
        text, count = re.subn(*MATMUL_FAULTS[fault], text)
        assert count == 1, f"{fault} has {count} places in the kernel"
        return text
    library, marker, kernel = text.rpartition('extern "C" __global__')
    kernel, count = re.subn(*(FAULTS | TILE_FAULTS)[fault], kernel)
    assert count > 0 or fault in FAULTS, f"{fault} has no place in the kernel"
    return library + marker + kernel


if __name__ == "__main__":
    fault, *command = sys.argv[1:]
    with open(next(word for word in command if word.endswith("kernel.cpp")), "r+") as file:
        text = damaged(file.read(), fault)
        file.seek(0)
        file.write(text)
        file.truncate()
    os.execvp(command[0], command)
