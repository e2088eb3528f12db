"""The command `patch-nvfuser`, which install scripts written for upstream call."""


def main() -> None:
    print("Nothing needs patching: this nvfuser works with torch as it is installed.")
