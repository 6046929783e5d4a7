"""The gradwire-bench command of an installed package, whose program sits beside the extension."""

import os
import sys
from pathlib import Path
from typing import NoReturn


def main() -> NoReturn:
    program = str(Path(__file__).with_name("gradwire-bench"))
    os.execv(program, [program, *sys.argv[1:]])
