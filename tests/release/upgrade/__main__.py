import argparse
import os
import sys
import traceback
from functools import partial

from benchmarks.common.report import Report
from benchmarks.common.stack import leave_own_site
from rollouts.recipes.agentgym_server import Server
from tests.release import upgrade
from tests.release.installs import TODAY
from tests.release.upgrade import migrating, old
from tests.release.upgrade.checks import CHECKS
from tests.release.upgrade.manual import Reader
from tests.release.upgrade.site import Site
from tests.release.upgrade.using import use
from tests.support.provider import Provider, by_checksum
from tests.support.stack import scratch_home
from tests.support.tiny import build_judge_model, build_tiny_model


class Results(Report):
    def nothing(self, name, found):
        self.figure(name, str(len(found)), "0", not found)
        for one in found:
            self.note(f"  {one}", "")

    def check(self, name, work):
        """Run a check, and go on to the next if it fails."""
        try:
            work()
        except Exception:
            traceback.print_exc()
            self.figure(name[:64], "fails", "holds", False)
        else:
            self.figure(name[:64], "holds", "holds", True)


def follow_the_manual(source, site, provider, results):
    with Server() as game:
        for name, work in Reader(source, site, provider, game.start()).steps():
            if isinstance(work, str):
                results.note(name[:64], f"not run: it {work}")
            else:
                results.check(name, work)
        game.shutdown()


def main():
    parser = argparse.ArgumentParser("make test-upgrade", description=upgrade.__doc__)
    parser.add_argument("--episodes", type=int, default=10_000, help="in the upgrade that is timed")
    parser.add_argument("--only-time", action="store_true", help="leave out the checks")
    arguments, results = parser.parse_args(), Results()
    leave_own_site()
    os.environ |= {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    with scratch_home() as folder, scratch_home() as home, Provider() as provider:
        source = old.unpack(folder / "source")
        release, site = old.install(source, folder / "venv"), Site(home)
        if not arguments.only_time:
            provider.default = by_checksum
            tiny = build_tiny_model(home / "models" / "tiny", max_position_embeddings=8192)
            build_judge_model(home / "models" / "tiny-judge", tiny)
            left = use(release, site, provider)
            runs = left.answers["runs"].values()
            results.note(
                f"episodes that 0.1.0 stored, in {len(runs)} runs", str(sum(len(one["list"]) for one in runs))
            )
            migrating.upgrade_with_kills(release, home, results)
            with site.start(TODAY):
                for check in CHECKS:
                    results.check(
                        check.__doc__, partial(check, old=release, site=site, left=left, provider=provider)
                    )
                follow_the_manual(source, site, provider, results)
        migrating.time_the_upgrade(release, arguments.episodes, results)
    return results.finish()


if __name__ == "__main__":
    sys.exit(main())
