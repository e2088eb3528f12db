"""`python -m nvfuser doctor`."""

import argparse
import sys

from ._doctor import doctor

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m nvfuser")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", help="report what nvfuser finds on this machine, and test that it works")
    parser.parse_args()
    sys.exit(0 if doctor() else 1)
