"""Runs a target under a limit of processor time, and keeps the shortest input for each way of failing."""

import signal
import time
import traceback
from pathlib import Path

ROOT = Path(__file__).parents[2]


class TooSlow(BaseException):
    """Not an `Exception`, which the code under test may catch."""


def _interrupt(*_):
    raise TooSlow


class Watch:
    def __init__(self, name, target, folder):
        self.name, self.target, self.folder, self.runs = name, target, folder, 0
        signal.signal(signal.SIGPROF, _interrupt)

    def seconds(self, data, limit):
        self.runs += 1
        began = time.process_time()
        try:
            signal.setitimer(signal.ITIMER_PROF, limit)
            try:
                self.target(data)
            finally:
                signal.setitimer(signal.ITIMER_PROF, 0)
        except (Exception, TooSlow) as error:
            self._keep(data, error)
        return time.process_time() - began

    def _keep(self, data, error):
        frames = traceback.extract_tb(error.__traceback__)
        ours = [one for one in frames if one.filename.startswith(str(ROOT)) and ".venv" not in one.filename]
        last = next((one for one in reversed(ours) if one.filename != __file__), ours[0])
        path = self.folder / f"{type(error).__name__}.{Path(last.filename).stem}.{last.lineno}"
        if not path.exists() or len(data) < path.stat().st_size:
            path.write_bytes(data)
