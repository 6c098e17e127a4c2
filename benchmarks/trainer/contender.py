"""One trainer on one workload, in a process of its own so that its peak memory is its alone."""

import contextlib
import json
import pkgutil
import sys
import tempfile
from pathlib import Path

from trainer.__main__ import peak_memory_mb

if __name__ == "__main__":
    function, workload, steps, options = json.loads(sys.argv[1])
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        run = pkgutil.resolve_name(f"benchmarks.trainer.{function}")
        seconds, tokens = run(workload, steps, Path(folder), options)
    print(json.dumps({"seconds": seconds, "tokens": tokens, "megabytes": peak_memory_mb()}))
