"""The entry point of the `tallyboost` command."""

import atexit
import gc
import sys

from tallyboost.cli.main import main


def run_cli() -> None:
    """Run the command in `sys.argv`, and exit with its exit code."""
    # Numba's objects live until exit. Garbage collection passes over them, during the job and at
    # interpreter shutdown, would take a quarter of a short command's time.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(gc.freeze)
    sys.exit(main())


if __name__ == "__main__":
    run_cli()
