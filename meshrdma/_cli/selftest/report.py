"""The report of a self-test, which must be safe to publish."""

import re
from dataclasses import dataclass, field
from typing import Any

import msgspec

from ctrlplane._schema.tokens import SCOPED_PREFIX
from ctrlplane._terminal import print_table, printable
from meshrdma._cli.doctor.host import Check
from meshrdma._cli.units import rate_text, size_text
from meshrdma._wireup import contacts

_CREDENTIAL = rf"(?:{re.escape(contacts.PREFIX)}|{re.escape(SCOPED_PREFIX)})[\w.-]+"
_FREE_TEXT = {"detail", "remedy", "failures", "skipped", "note"}


@dataclass
class Row:
    """The checks of one link, between two kinds of memory."""

    link: str
    local_memory: str | None = None
    remote_memory: str | None = None
    rails: list[tuple[str, str]] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)
    bytes_per_second: dict[str, float] = field(default_factory=dict)
    nominal_bytes_per_second: float | None = None
    passed: list[str] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)
    skipped: str | None = None
    note: str | None = None

    def memories(self) -> str:
        return f"{self.local_memory} to {self.remote_memory}" if self.local_memory else ""

    def title(self) -> str:
        return f"{self.link} ({self.memories()})" if self.local_memory else self.link


@dataclass
class Report:
    hosts: dict[str, list[Check]]
    rows: list[Row]
    transfer_bytes: int
    seconds: float

    def failure(self) -> str | None:
        failed = [
            f"{host}'s {fact.name}"
            for host, facts in self.hosts.items()
            for fact in facts
            if fact.status == "failed"
        ]
        failed += [row.title() for row in self.rows if row.failures]
        return f"the self-test failed on {'; '.join(failed)}" if failed else None

    def without_secrets(self, token: str | None) -> "Report":
        """Messages come from drivers and from the other host, so none is trusted to be clean."""
        secret = re.compile("|".join([_CREDENTIAL, *([re.escape(token)] if token else [])]))

        def clean(value: Any, is_free_text: bool) -> Any:
            if isinstance(value, dict):
                return {k: clean(v, is_free_text or k in _FREE_TEXT) for k, v in value.items()}
            if isinstance(value, list):
                return [clean(item, is_free_text) for item in value]
            return secret.sub("[removed]", value) if is_free_text and value is not None else value

        return msgspec.convert(clean(msgspec.to_builtins(self), False), Report)


def show(report: Report) -> None:
    for host, facts in report.hosts.items():
        lines = [
            (fact.name, fact.status, "; ".join(filter(None, [fact.detail, fact.remedy])))
            for fact in facts
        ]
        print_table((host.upper(), "STATUS", "DETAIL"), lines, fit=False)
        print()
    headings = ("LINK", "MEMORY", "PATH", "READ", "WRITE", "NOMINAL", "RESULT")
    print_table(headings, map(_cells, report.rows), fit=False)
    remarks = []
    for row in report.rows:
        remarks += [f"FAILED {row.title()}, {name}: {why}" for name, why in row.failures.items()]
        remarks += [f"Skipped {row.link}: {row.skipped}"] if row.skipped else []
        remarks += [f"Note on {row.link}: {row.note}"] if row.note else []
    passed = sum(len(row.passed) for row in report.rows)
    failed = sum(len(row.failures) for row in report.rows)
    print("", *map(printable, dict.fromkeys(remarks)), sep="\n")
    print(
        f"{passed} checks passed and {failed} failed in {report.seconds:.0f} s. "
        f"The rates are of one transfer of {size_text(report.transfer_bytes)} at a time."
    )


def _cells(row: Row) -> list[str]:
    nominal = row.nominal_bytes_per_second

    def rate(name: str) -> str:
        if (measured := row.bytes_per_second.get(name)) is None:
            return "-"
        return rate_text(measured) + (f" ({measured / nominal:.0%})" if nominal else "")

    if row.failures:
        result = f"FAILED: {', '.join(row.failures)}"
    else:
        result = "skipped" if row.skipped else f"{len(row.passed)} ok"
    rates = [rate("read"), rate("write"), rate_text(nominal) if nominal else "-"]
    return [row.link, row.memories(), ", ".join(row.paths), *rates, result]
