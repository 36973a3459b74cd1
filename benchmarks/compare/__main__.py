"""Runs meshrdma, its peers and the machine's floors on the same work, and checks the targets."""

import argparse
import subprocess
import sys

from tests import lab

from . import about, cases, environment, in_guest, lineup, on_host, report
from .paths import PAGE, PEERS_PYTHON, PLOT, README, RESULTS, ROOT
from .results import Results

_PEER_FAMILIES = {"nixl", "mooncake", "dlslime", "gloo"}


def main() -> None:
    options = _parse_options()
    host = [name for name in options.contenders if name in lineup.ON_HOST]
    guest = [name for name in options.contenders if name in lineup.IN_GUEST]
    families = set(map(lineup.family, options.contenders))

    if not environment.is_isolated():  # Whatever needs the network must happen before the restart.
        peers = bool(families & _PEER_FAMILIES)
        if lacking := environment.missing_packages(families, peers=peers, guest=bool(guest)):
            sys.exit(f"The comparison needs more packages: apt-get install {' '.join(lacking)}")
        if options.write:
            for page in (PAGE, README):
                report.page_around_report(page)  # This fails now, rather than after the run.
        if peers or options.write:
            environment.install_peers()
        if guest:
            lab.prepare()
        environment.restart_isolated()

    results = Results(about.describe(families, options.rounds))
    try:
        on_host.run(results, host, options.cases, options.rounds)
        if guest:
            in_guest.run(results, guest, options.cases, options.rounds)
    finally:
        results.save(RESULTS)  # What was measured before a failure is still worth having.
        print(f"Raw samples: {RESULTS}", file=sys.stderr)

    text = report.render(results)
    print(text)
    if options.write:
        draw = [str(PEERS_PYTHON), "-m", f"{__package__}.plot", str(RESULTS), str(PLOT)]
        subprocess.run(draw, cwd=ROOT, check=True, timeout=120)
        report.write_page(PAGE, text)
        report.write_page(README, report.render_summary(results))


def _parse_options() -> argparse.Namespace:
    everyone = (*lineup.ON_HOST, *lineup.IN_GUEST)
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    parser.add_argument(
        "--only",
        metavar="NAME,...",
        help=f"contenders, or a prefix such as nixl: {', '.join(everyone)}",
    )
    parser.add_argument(
        "--cases",
        metavar="NAME,...",
        nargs="+",
        help=f"cases, or a prefix such as blocks: {', '.join(cases.NAMES)}",
    )
    parser.add_argument("--rounds", type=int, default=3, metavar="N", help="default: 3")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--guest", action="store_true", help="run only the rdma part")
    where.add_argument("--no-guest", action="store_true", help="leave the rdma part out")
    parser.add_argument(
        "--write", action="store_true", help="update docs/performance.md, its plot and the README"
    )
    options = parser.parse_args()

    def select(wanted: str | None, known: tuple[str, ...]) -> list[str]:
        if wanted is None:
            return list(known)
        chosen = []
        for word in wanted.split(","):
            matches = [name for name in known if f"{name}-".startswith(f"{word}-")]
            if not matches:
                parser.error(f"{word!r} is none of: {', '.join(known)}")
            chosen += matches
        return chosen

    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    options.cases = select(options.cases and ",".join(options.cases), cases.NAMES)
    guest_cases = {case.name for case in (*lineup.ONE_CABLE.cases, *lineup.TWO_CABLES.cases)}
    left_out = set(lineup.ON_HOST if options.guest else ())
    if options.no_guest or guest_cases.isdisjoint(options.cases):
        left_out.update(lineup.IN_GUEST)
    options.contenders = [name for name in select(options.only, everyone) if name not in left_out]
    if not options.contenders:
        parser.error("these options leave nothing to run")
    return options


if __name__ == "__main__":
    main()
