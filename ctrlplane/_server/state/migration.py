"""Reads keys that an earlier release has stored, and that are no longer written."""

from typing import Any

import msgspec

from ctrlplane._server.state.cache import Handler
from ctrlplane._server.state.tables import set_cell
from ctrlplane._server.store.interface import Entry


class Holdings:
    """Presents the `fleet/holdings/` keys, one for each version of some weights, as the
    announcements that their publishers would make now. Like those, they end with their leases."""

    def __init__(self, announce: Handler) -> None:
        self._announce = announce
        self._by_agent: dict[tuple[str, str], dict[str, dict[str, Any]]] = {}

    def on_key(self, names: list[str], entry: Entry | None) -> None:
        scope, alias, key = names
        old = self._by_agent.get((scope, alias), {}).get(key)
        new = None if entry is None else msgspec.json.decode(entry.value)
        set_cell(self._by_agent, (scope, alias), key, new)
        if (holding := new or old) is None:
            return
        parts = [
            {"number": it["version"], "order": it["version"], "group": "holdings"}
            | {field: it[field] for field in ("rank", "world_size", "digest")}
            for it in self._by_agent.get((scope, alias), {}).values()
            if it["name"] == holding["name"] and it["rank"] is not None
        ]
        value = Entry("", msgspec.json.encode({"parts": parts}), 0, None) if parts else None
        self._announce([scope, alias, f"weights/{holding['name']}"], value)
