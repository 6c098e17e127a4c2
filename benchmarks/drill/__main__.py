import argparse
import signal
import subprocess
import sys
from pathlib import Path

from benchmarks.common.report import Report
from benchmarks.drill.disks import enter_private_mounts
from benchmarks.drill.lab import running_lab
from webapp.stack import eprint

_PARTS = {
    "review,reports,logging": 40,
    "discovery": 24,
    "questions,scoring": 28,
    "imports": 24,
    "training": 14,
    "agent": 17,
    "workers": 18,
    "terminal": 28,
    "sweep": 14,
}
"""The parts of the whole drill, each with its number of faults."""
_WORKS = [name for part in _PARTS for name in part.split(",")]
_OTHER_PARTS = ("recovery", "load")


def main() -> int:
    parser = argparse.ArgumentParser(prog="make drill")
    parts = f"recovery, load, or some of {','.join(_WORKS)} (default: every part in turn)"
    parser.add_argument("part", nargs="?", type=_checked, help=parts)
    parser.add_argument("--faults", nargs="+", default=["*"], help="names or patterns (default: all)")
    parser.add_argument("--count", type=int, help="of faults (default: one of each)")
    parser.add_argument("--seed", type=int, default=0, help="for the order and the moments of the faults")
    parser.add_argument("--minutes", type=float, help="under load (10), or after which no fault begins (40)")
    parser.add_argument("--broker", choices=["redis", "postgres"], default="redis")
    parser.add_argument("--keep", type=Path, help="an empty folder in which to leave the processes' logs")
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if arguments.part:
        return _run_part(arguments)
    if arguments.keep or arguments.faults != ["*"]:
        parser.error("--keep and --faults need a part")
    return _run_all()


def _checked(part: str) -> str:
    if part not in _OTHER_PARTS and (unknown := set(part.split(",")).difference(_WORKS)):
        raise argparse.ArgumentTypeError(f"{min(unknown)!r} is none of {', '.join(_WORKS)}")
    return part


def _run_all() -> int:
    """Run each part in a process of its own, since a process can open only one database."""
    parts = [*([part, f"--count={count}"] for part, count in _PARTS.items()), *map(str.split, _OTHER_PARTS)]
    failed = []
    for part in parts:
        print(f"\n{part[0]}", flush=True)
        if subprocess.run([sys.executable, "-m", "benchmarks.drill", *part, *sys.argv[1:]]).returncode:
            failed.append(part[0])
    print(f"\nParts that missed a target: {'; '.join(failed) or 'none'}")
    return int(bool(failed))


def _run_part(arguments: argparse.Namespace) -> int:
    report, breaks = Report(), arguments.part not in _OTHER_PARTS
    small_disks = breaks and enter_private_mounts()
    if breaks and not small_disks:
        eprint("No disk will be filled, since this machine does not let a process mount one for itself.")
    with running_lab(arguments.keep, redis=arguments.broker == "redis", small_disks=small_disks) as lab:
        # These import models, so the database must be open first.
        from benchmarks.drill.breaking import Breaking
        from benchmarks.drill.holding import hold
        from benchmarks.drill.recovering import time_recoveries

        if breaks:
            breaking = Breaking(lab, report, arguments.part.split(","), arguments.faults)
            breaking.run(arguments.count, arguments.seed, arguments.minutes or 40)
        elif arguments.part == "recovery":
            time_recoveries(lab, report)
        else:
            hold(lab, report, arguments.minutes or 10)
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
