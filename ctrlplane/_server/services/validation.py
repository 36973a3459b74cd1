"""Checks requests against the limits that their types cannot express."""

import msgspec

from ctrlplane._schema.arguments import check_labels, check_name
from ctrlplane._schema.errors import Rejected
from ctrlplane._schema.json_values import plain_json
from ctrlplane._schema.limits import MAX_RECORD_BYTES, MAX_VALUE_BYTES
from ctrlplane._schema.models import Changes
from ctrlplane._schema.protocol import Caller, JoinRequest
from ctrlplane._schema.topology import Topology


def valid_name(kind: str, value: str | None) -> str:
    if value is None:
        raise Rejected(f"the request names no {kind}")
    try:
        return check_name(kind, value)
    except ValueError as error:
        raise Rejected(str(error)) from None


def valid_labels(labels: dict[str, str]) -> dict[str, str]:
    try:
        return check_labels(labels)
    except ValueError as error:
        raise Rejected(str(error)) from None


def valid_json(what: str, value: object, limit: int) -> None:
    try:
        plain_json(what, value, limit)
    except ValueError as error:
        raise Rejected(str(error)) from None


def valid_caller(caller: Caller) -> Caller:
    valid_name("scope", caller.scope)
    valid_name("alias", caller.alias)
    return caller


def check_topology(topology: Topology) -> None:
    for index, rule in enumerate(topology.links):
        valid_labels(rule.select)
        valid_labels(rule.to or {})
        if flaw := rule.flaw():
            raise Rejected(f"links[{index}]: {flaw}")
    valid_json("the topology", msgspec.to_builtins(topology), MAX_VALUE_BYTES)


def check_join(request: JoinRequest) -> None:
    caller, record = request.caller, request.record
    valid_name("scope", caller.scope)
    if caller.alias:
        valid_name("alias", caller.alias)
    if (caller.alias, caller.run) != (record.alias, record.run):
        raise Rejected("the record's alias and run must be the caller's")
    valid_labels(record.labels)
    if (size := len(msgspec.json.encode(record))) > MAX_RECORD_BYTES:
        raise Rejected(f"the agent's record is {size} bytes long; the limit is {MAX_RECORD_BYTES}")
    check_changes(request.changes)


def check_changes(changes: Changes) -> None:
    for name, region in changes.regions.items():
        valid_name("region name", name)
        if region is not None and region.name != name:
            raise Rejected(f"the region filed under {name!r} carries another name")
    for peer in changes.specs:
        valid_name("peer alias", peer)
    for key in changes.served_versions:
        valid_name("holding's key", key)


def check_total(what: str, total: int, limit: int) -> None:
    if total > limit:
        raise Rejected(f"the agent would have {total} {what}; the limit is {limit}; remove some")
