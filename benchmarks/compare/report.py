"""Renders the results as Markdown, and writes them into the performance page and the README."""

from collections.abc import Sequence
from pathlib import Path

from . import targets
from .labels import CONTENDERS, GROUPS, METRICS, TIMES, in_unit, rounded
from .results import Figures, Results

_BEGIN, _END = "<!-- compare:begin -->", "<!-- compare:end -->"

_SUMMARY_METRICS = ("read-8B", "blocks-256B", "blocks-16KiB", "read-64MiB", "notify")
_SUMMARY_ROWS = {  # the engine, its path, and whether it encrypts
    "meshrdma-veth-tls": ("meshrdma", "tcp, two namespaces", "yes"),
    "meshrdma-veth-plain": ("meshrdma, `encrypt=False`", "tcp, two namespaces", "no"),
    "nixl-veth": ("NIXL", "tcp, two namespaces", "no"),
    "meshrdma-tcp": ("meshrdma", "tcp, loopback", "no"),
    "nixl-tcp": ("NIXL", "tcp, loopback", "no"),
    "mooncake": ("Mooncake", "tcp, loopback", "no"),
    "dlslime": ("DLSlime", "tcp, loopback", "no"),
    "meshrdma-local": ("meshrdma", "same host", "no"),
    "nixl-local": ("NIXL", "same host", "no"),
}


def render(results: Results) -> str:
    figures = results.figures()
    tables = {title: _figures_table(group, figures) for title, group in GROUPS.items()}
    tables["Targets"] = _targets_table(figures)
    about = "\n".join(f"- {topic}: {text}" for topic, text in results.about.items())
    return "\n\n".join([about, *(f"### {title}\n\n{t}" for title, t in tables.items() if t)])


def render_summary(results: Results) -> str:
    """The README's table."""
    figures = results.figures()
    header = ["Engine", "Path", "Encrypted", *(", ".join(METRICS[it]) for it in _SUMMARY_METRICS)]
    rows = [
        [*words, *cells]
        for contender, words in _SUMMARY_ROWS.items()
        if any(cells := [_cell(figures, contender, metric) for metric in _SUMMARY_METRICS])
    ]
    return _table(header, rows, text_columns=3)


def page_around_report(page: Path) -> tuple[str, str]:
    """The page's own text before and after the report, markers included."""
    before, begin, rest = page.read_text().partition(_BEGIN)
    _, end, after = rest.partition(_END)
    if not end:
        raise ValueError(f"{page} must hold {_BEGIN} and then {_END}")
    return before + begin, end + after


def write_page(page: Path, report: str) -> None:
    before, after = page_around_report(page)
    page.write_text(f"{before}\n{report}\n{after}")


def _cell(figures: Figures, contender: str, metric: str) -> str:
    value = figures.get((contender, metric))
    return "" if value is None else rounded(in_unit(metric, value))


def _figures_table(group: dict[str, str], figures: Figures) -> str:
    contenders = [name for name in group if any((name, metric) in figures for metric in METRICS)]
    rows = [
        [f"{label}, {unit}", *(_cell(figures, name, metric) for name in contenders)]
        for metric, (label, unit) in METRICS.items()
        if any((name, metric) in figures for name in contenders)
    ]
    return _table(["Case", *(group[name] for name in contenders)], rows, text_columns=1)


def _targets_table(figures: Figures) -> str:
    verdict = {True: "met", False: "**missed**"}
    rows = []
    for target in targets.TARGETS:
        ratio = target.ratio(figures)
        if ratio is None:
            continue
        sign, sense = ("≤", "the time") if target.bounds_time else ("≥", "as fast")
        rows.append(
            [
                CONTENDERS[target.contender],
                METRICS[target.metric].label,
                _baseline_of(target),
                f"{rounded(ratio)}{TIMES} {sense}",
                f"{sign} {target.bound:g}{TIMES}",
                verdict[target.is_met(ratio)],
            ]
        )
    if (share := targets.lesser_cable_share(figures)) is not None:
        rows.append(
            [
                CONTENDERS["meshrdma-striped"],
                METRICS["striped-16MiB"].label,
                "both cables together",
                f"{share:.0%} on the less used",
                f"≥ {targets.LEAST_CABLE_SHARE:.0%}",
                verdict[share >= targets.LEAST_CABLE_SHARE],
            ]
        )
    return _table(["Path", "Case", "Against", "Ratio", "Target", "Result"], rows, text_columns=6)


def _baseline_of(target: targets.Target) -> str:
    if target.baselines == (target.contender,) and target.baseline_metric:
        return METRICS[target.baseline_metric].label
    return (
        CONTENDERS[target.baselines[0]] if len(target.baselines) == 1 else "the best other engine"
    )


def _table(header: Sequence[str], rows: Sequence[Sequence[str]], *, text_columns: int) -> str:
    """Pad the cells, so that the table also reads well in a terminal.

    The columns after the first `text_columns` hold numbers.
    """
    if not rows:
        return ""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * w if i < text_columns else "-" * (w - 1) + ":" for i, w in enumerate(widths)]

    def line(cells: Sequence[str]) -> str:
        padded = (
            cell.ljust(widths[i]) if i < text_columns else cell.rjust(widths[i])
            for i, cell in enumerate(cells)
        )
        return f"| {' | '.join(padded)} |"

    return "\n".join(map(line, [header, rule, *rows]))
