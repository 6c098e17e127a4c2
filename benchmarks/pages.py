"""Times the pages, search and live updates of a real stack on loopback, at two sizes of database."""

import argparse
import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.report import Report
from webapp.stack.database import open_database


@contextlib.contextmanager
def running_stack() -> Iterator[str]:
    """Yields its sign-in link."""
    command = [str(Path(sys.executable).with_name("turnlens")), "up", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as stack:
        try:
            assert stack.stdout
            yield next(found[0] for line in stack.stdout if (found := re.search(r"http://\S+", line)))
        finally:
            stack.send_signal(signal.SIGINT)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[20_000, 200_000], help="episodes in the run")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the seeded data for the next time")
    arguments, report = parser.parse_args(), Report()
    for name in ("DATABASE_URL", "CELERY_BROKER_URL"):
        os.environ.pop(name, None)
    with tempfile.TemporaryDirectory(prefix="turnlens-bench-") as scratch:
        Path(scratch).chmod(0o711)
        os.environ["TURNLENS_HOME"] = str(arguments.keep or scratch)
        with open_database():
            from benchmarks import page_checks  # needs Django set up

            for size in arguments.sizes:
                run = page_checks.seed(size)
                with running_stack() as link:
                    page_checks.check_size(report, link, run)
            with running_stack() as link:
                page_checks.check_extremes(report, link)
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
