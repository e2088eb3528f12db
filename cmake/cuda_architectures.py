"""Chooses what nvcc builds for. Takes nvcc, TORCH_CUDA_ARCH_LIST and CUDA_COMPUTE_CAP.

Prints a CMake list: where the choice came from, then codes such as sm_90 for a cubin and compute_90 for PTX.
"""

from __future__ import annotations

import re
import subprocess
import sys

# A cubin also runs on later GPUs of its major version.
DEFAULT = [75, 80, 90, 100, 120]
FAMILIES = {
    "turing": "7.5+PTX",
    "ampere": "8.0 8.6+PTX",
    "ampere+tegra": "8.7",
    "ada": "8.9+PTX",
    "hopper": "9.0+PTX",
    "blackwell": "10.0 12.0+PTX",
    "blackwell+tegra": "11.0",
}
# The first architecture that has each suffix.
SUFFIXES = {"": 0, "a": 90, "f": 100}


def output_of(*command: str) -> str:
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return "" if result.returncode else result.stdout


def asked_for(setting: str, text: str, known: list[int]) -> list[str]:
    codes = []
    for word in re.findall(r"[^\s;,\"']+", re.sub(r"\s*\+\s*", "+", text)):
        name = word.lower().removesuffix("+ptx")
        if name == "native":
            codes += detected(known) or sys.exit(f"{setting} asks for '{word}', but no GPU that nvcc knows was found.")
            continue
        if name in FAMILIES:
            codes += asked_for(f"{word} in {setting}", FAMILIES[name], known)
            continue
        match = re.fullmatch(r"(?:sm_?)?(\d+)\.?(\d)([af]?)", name)
        number = int(match[1] + match[2]) if match else 0
        if not match or number not in known or number < SUFFIXES[match[3]]:
            sys.exit(
                f"{setting} asks for '{word}', which this nvcc cannot build. The choices are "
                f"{', '.join(str(each / 10) for each in known)}, each with or without +PTX; the suffix a from 9.0 "
                f"and f from 10.0; {', '.join(map(str.title, FAMILIES))}; and native."
            )
        codes.append(f"sm_{number}{match[3]}")
        if name != word.lower():
            codes.append(f"compute_{number}{match[3]}")
    return codes


def detected(known: list[int]) -> list[str]:
    listing = output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    codes = []
    for number in sorted({int(major + minor) for major, minor in re.findall(r"^(\d+)\.(\d)\s*$", listing, re.M)}):
        if number in known:
            codes.append(f"sm_{number}")
        elif lower := [each for each in known if each < number]:
            print(f"This nvcc does not know the GPU's sm_{number}, so it builds PTX for {lower[-1]}.", file=sys.stderr)
            codes.append(f"compute_{lower[-1]}")
        else:
            print(f"This nvcc is too new for the GPU's sm_{number}, so NVRTC will compile for it.", file=sys.stderr)
    return codes


def choose(nvcc: str, arch_list: str, compute_cap: str) -> tuple[str, list[str]]:
    known = sorted({int(number) for number in re.findall(r"sm_(\d+)", output_of(nvcc, "--list-gpu-code"))})
    if not known:
        sys.exit(f"`{nvcc} --list-gpu-code` lists nothing; set CMAKE_CUDA_COMPILER to a recent nvcc, or to OFF.")
    for setting, text in ("TORCH_CUDA_ARCH_LIST", arch_list), ("CUDA_COMPUTE_CAP", compute_cap):
        if codes := asked_for(setting, text, known):
            return setting, codes
    if codes := detected(known):
        return "this machine's GPUs", codes
    usual = [number for number in DEFAULT if number in known]
    return "the default list", [*(f"sm_{number}" for number in usual), f"compute_{usual[-1]}"]


if __name__ == "__main__":
    origin, codes = choose(*sys.argv[1:])
    print(origin, *dict.fromkeys(codes), sep=";")
