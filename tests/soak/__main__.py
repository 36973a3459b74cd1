"""Run agents through seeded faults. Exits with 1 if a guarantee did not hold."""

import argparse
import secrets
import signal

from tests.soak.driver import Soak
from tests.soak.fleet import LONG_LIVED


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--seconds", type=float, default=1200, help="default: %(default)s")
    parser.add_argument("--faults", type=int, default=0, help="go on until there were this many")
    parser.add_argument("--seed", type=int, default=secrets.randbits(32), help="default: random")
    parser.add_argument("--agents", type=int, default=6, help="default: %(default)s")
    parser.add_argument(
        "--transports",
        default="local,tcp",
        help="best first; a few agents get only the last (default: %(default)s)",
    )
    parser.add_argument(
        "--encrypt", action="store_true", help="encrypt the tcp links, as those between hosts are"
    )
    options = parser.parse_args()
    if options.agents <= LONG_LIVED:
        parser.error(f"--agents must be more than {LONG_LIVED}")

    # Unwinding on SIGTERM leaves no process behind.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    print(f"seed {options.seed}: {options.agents} agents for {options.seconds:g} s", flush=True)
    with Soak(options.seed, options.agents, options.transports.split(","), options.encrypt) as soak:
        try:
            counts = soak.run(options.seconds, options.faults)
        except Exception as error:
            soak.explain()
            error.add_note(f"seed {options.seed}, after {soak.faults.total()} faults")
            raise
    print(f"faults: {soak.faults.total()} ({_listing(soak.faults)})")
    print(f"transfers: {counts.pop('transfers')}, of {counts.pop('bytes') / 1e9:.1f} GB")
    print(f"other counts, with errors of the expected kinds: {_listing(counts)}")
    print(f"links seen after a round: {_listing(soak.links)}")
    for alias, samples in soak.usage.items():
        figures = zip(samples[0]._fields, samples[0], samples[-1], strict=True)
        print(f"{alias}:", ", ".join(f"{name} {old} -> {new}" for name, old, new in figures))


def _listing(counter):
    return ", ".join(f"{name} {count}" for name, count in counter.most_common())


if __name__ == "__main__":
    main()
