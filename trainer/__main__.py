"""The trainer process: an assignment on stdin, events on the descriptor named by its one argument."""

import os
import resource
import signal
import sys
import threading
import traceback

from rollouts.errors import Refusal
from trainer.events import Assignment, Event, Failed, Finished
from trainer.failures import describe


def main() -> int:
    pipe = os.fdopen(int(sys.argv[1]), "wb")
    os.set_inheritable(pipe.fileno(), False)
    lock = threading.Lock()

    def emit(event: Event) -> None:
        with lock:
            pipe.write(event.model_dump_json().encode() + b"\n")
            pipe.flush()

    try:
        line = sys.stdin.buffer.readline()
        threading.Thread(target=_die_when_stdin_closes, daemon=True).start()
        # torch takes seconds to import, and the parent may die meanwhile.
        from trainer.loop import train

        train(Assignment.model_validate_json(line), emit)
    except Refusal as refusal:
        emit(Failed(cause=str(refusal), refused=True))
        return 2
    except Exception as error:
        traceback.print_exc()
        emit(Failed(cause=describe(error)))
        return 1
    emit(Finished(peak_memory_mb=_peak_memory_mb()))
    return 0


def _die_when_stdin_closes() -> None:
    while os.read(sys.stdin.fileno(), 4096):
        pass
    os.killpg(os.getpid(), signal.SIGKILL)


def _peak_memory_mb() -> float:
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit / 2**20


if __name__ == "__main__":
    sys.exit(main())
