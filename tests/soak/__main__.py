"""`make soak`: many seeds, shared among workers. Ctrl-C ends it after the seeds that are under way."""

import argparse
import collections
import os
import sys
import time

from tests.soak import workers
from tests.soak.scenario import CHANCES


def soak(seeds, jobs):
    tally, failed, started = collections.Counter(), [], time.monotonic()
    for outcome in workers.play(seeds, jobs):
        if outcome.failure:
            print(outcome.failure)
            failed.append(outcome.seed)
        stopped = [phase for phase in outcome.stopped if phase != "Complete"]
        result = "FAILED" if outcome.failure else f"ok after {'+'.join(stopped)}" if stopped else "ok"
        print(f"seed {outcome.seed}: {result} in {outcome.seconds:.0f} s: {', '.join(outcome.had)}", flush=True)
        tally.update(["seeds", *outcome.had, *["stopped with a reason"] * bool(stopped)])
    print()
    for name in dict.fromkeys(("seeds", *CHANCES, *sorted(tally))):
        print(f"{tally[name]:5} {name}")
    print(f"{time.monotonic() - started:5.0f} seconds")
    print(f"{len(failed):5} failed", *(f"\n      make soak SEEDS=1 FIRST_SEED={seed}" for seed in sorted(failed)))
    return bool(failed)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("only", type=int, nargs="*", metavar="SEED", help="run just these")
parser.add_argument("--seeds", type=int, default=200)
parser.add_argument("--first-seed", type=int, default=1)
parser.add_argument("--jobs", type=int, default=1, help="how many seeds run at once")
options = parser.parse_args()
if options.jobs < 1:
    parser.error("--jobs must be at least 1")
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# A fleet this small needs no second thread in Go, and idle ones would only spin.
os.environ.setdefault("GOMAXPROCS", "1")
os.environ.setdefault("GOGC", "400")
sys.exit(soak(options.only or range(options.first_seed, options.first_seed + options.seeds), options.jobs))
