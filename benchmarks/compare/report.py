"""Renders the results as Markdown, and writes them into the performance page."""

from collections.abc import Sequence

from . import targets
from .labels import CONTENDERS, GROUPS, METRICS, TIMES, in_unit, rounded
from .paths import PAGE
from .results import Figures, Results

_BEGIN, _END = "<!-- compare:begin -->", "<!-- compare:end -->"


def render(results: Results) -> str:
    figures = results.figures()
    tables = {title: _figures_table(group, figures) for title, group in GROUPS.items()}
    tables["Targets"] = _targets_table(figures)
    about = "\n".join(f"- {topic}: {text}" for topic, text in results.about.items())
    return "\n\n".join([about, *(f"### {title}\n\n{t}" for title, t in tables.items() if t)])


def page_around_report() -> tuple[str, str]:
    """The page's own text before and after the report, markers included."""
    before, begin, rest = PAGE.read_text().partition(_BEGIN)
    _, end, after = rest.partition(_END)
    if not end:
        raise ValueError(f"{PAGE} must hold {_BEGIN} and then {_END}")
    return before + begin, end + after


def write_page(report: str) -> None:
    before, after = page_around_report()
    PAGE.write_text(f"{before}\n{report}\n{after}")


def _figures_table(group: dict[str, str], figures: Figures) -> str:
    def cell(contender: str, metric: str) -> str:
        value = figures.get((contender, metric))
        return "" if value is None else rounded(in_unit(metric, value))

    contenders = [name for name in group if any((name, metric) in figures for metric in METRICS)]
    rows = [
        [f"{label}, {unit}", *(cell(name, metric) for name in contenders)]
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
