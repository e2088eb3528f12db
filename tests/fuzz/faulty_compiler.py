"""Stands in for the emulator's compiler: `faulty_compiler.py FAULT COMPILER...` damages the kernel, then compiles."""

import os
import re
import sys

FAULTS = {
    "dropped_tail_element": (r"(column[^&)\n]* < extent\d+)", r"\1 - 1"),
    "missing_barrier": (r"block_sync\(\);", ""),
    "wrong_identity": (r"(acc_\d+\[\w+\] = )\(?-infinity\)?;", r"\g<1>0;"),
}

if __name__ == "__main__":
    fault, *command = sys.argv[1:]
    with open(next(word for word in command if word.endswith("kernel.cpp")), "r+") as file:
        library, marker, kernel = file.read().rpartition('extern "C" __global__')
        file.seek(0)
        file.write(library + marker + re.sub(*FAULTS[fault], kernel))
        file.truncate()
    os.execvp(command[0], command)
