"""`rlhf train` for one job of a grid. It ends with the grid, since it would keep its folder locked."""

import os
import sys
import threading
from importlib import import_module


def _end_with_grid(pipe: int) -> None:
    os.read(pipe, 1)  # Nothing is ever written, so this returns when the other end closes.
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with_grid, args=(os.dup(0),), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    sys.exit(import_module("rlhf.cli").main())
