"""Checks requests against the limits that their types cannot express, such as sizes in bytes.

The router checks every request body, so that no route can forget to. These checks are not in the
models' `__post_init__`, which would also run each time that a client builds a request.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec

from ctrlplane._schema import protocol as wire
from ctrlplane._schema.arguments import check_labels, check_name
from ctrlplane._schema.errors import Rejected
from ctrlplane._schema.json_values import plain_json
from ctrlplane._schema.limits import MAX_RECORD_BYTES, MAX_VALUE_BYTES
from ctrlplane._schema.models import Changes
from ctrlplane._schema.pair_keys import run_of
from ctrlplane._schema.uploads import Part


@contextmanager
def as_rejection() -> Iterator[None]:
    """Turn a validator's ValueError into the error that the client receives."""
    try:
        yield
    except ValueError as error:
        raise Rejected(str(error)) from None


def check_request(body: object) -> None:
    """Raise ValueError if the body breaks a limit. Every request has a scope or a caller."""
    if isinstance(body, Part):
        return  # It is checked as a request once it is whole.
    subject: Any = getattr(body, "caller", body)
    check_name("scope", subject.scope)
    # An agent that joins with an empty alias is given one.
    alias = getattr(subject, "alias", None)
    if alias is not None and (alias or not isinstance(body, wire.JoinRequest)):
        check_name("alias", alias)
    check_labels(getattr(body, "select", None))
    match body:
        case wire.AnnouncementsRequest(topic):
            check_name("topic", topic)
        case wire.JoinRequest(caller, record, changes):
            if (caller.alias, caller.run) != (record.alias, record.run):
                raise ValueError("the record's alias and run must be the caller's")
            if caller.run != run_of(caller.owner):
                raise ValueError(
                    "the run id does not come from the owner secret; "
                    "run the same release of meshrdma as the control plane"
                )
            check_labels(record.labels)
            if (size := len(msgspec.json.encode(record))) > MAX_RECORD_BYTES:
                raise ValueError(
                    f"the agent's record is {size} bytes long; the limit is {MAX_RECORD_BYTES}"
                )
            _check_changes(changes)
        case wire.RecordRequest():
            check_name("alias", body.alias)
        case wire.UpdateRequest():
            _check_changes(body.changes)
        case wire.SubmitRequest() | wire.BroadcastRequest():
            check_name("id", body.id)
            check_name("command", body.command)
            plain_json("args", body.args, MAX_VALUE_BYTES)
            if (to := getattr(body, "to", None)) is not None:
                check_name("to", to)
        case wire.FinishRequest():
            plain_json("the result", body.result, MAX_VALUE_BYTES)
        case wire.TopologyRequest():
            plain_json("the topology", msgspec.to_builtins(body.topology), MAX_VALUE_BYTES)


def _check_changes(changes: Changes) -> None:
    for name, region in changes.regions.items():
        check_name("region name", name)
        if region is not None and region.name != name:
            raise ValueError(f"the region filed under {name!r} carries another name")
    for peer in changes.specs:
        check_name("peer alias", peer)
    for topic, value in changes.announcements.items():
        plain_json(f"the announcement under {check_name('topic', topic)!r}", value, MAX_VALUE_BYTES)
