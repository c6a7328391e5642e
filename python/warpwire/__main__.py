"""Starts the `warpwire` program, which lies inside the package."""

import os
import signal
import sys
from pathlib import Path

from warpwire import _core


def main() -> None:
    # Python ignores these, and the program and its ranks would inherit that.
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    program = Path(_core.__file__).parent / "bin" / "warpwire"
    os.execv(program, [str(program), *sys.argv[1:]])


if __name__ == "__main__":
    main()
