"""Indexes the small records that agents announce under topics, and wakes those who wait for one."""

import asyncio
import hashlib
import itertools
from collections.abc import Collection, Iterator

import msgspec

from ctrlplane._schema.protocol import AnnouncementsRequest, FoundAnnouncements
from ctrlplane._server.services.waiting import wait_for
from ctrlplane._server.state import keys
from ctrlplane._server.state.cache import StateCache
from ctrlplane._server.state.keys import AgentKey
from ctrlplane._server.state.migration import Holdings
from ctrlplane._server.state.tables import added_to, set_cell
from ctrlplane._server.store.interface import Entry

_Topic = tuple[str, str]  # a scope and a topic
_TOPICS_SEARCHED = 20_000
_TOPICS_LISTED = 1000


class Announcements:
    def __init__(self, cache: StateCache) -> None:
        self._by_agent: dict[AgentKey, dict[str, Entry]] = {}
        self._by_topic: dict[_Topic, dict[str, Entry]] = {}  # then by alias
        self._by_scope: dict[str, dict[str, dict[str, Entry]]] = {}  # then by topic and alias
        self._answers: dict[_Topic, FoundAnnouncements] = {}  # Many readers ask the same.
        self._waiters: dict[_Topic, set[asyncio.Event]] = {}
        cache.handlers[keys.ANNOUNCEMENTS] = self._on_key
        cache.handlers[keys.HOLDINGS] = Holdings(self._on_key).on_key

    def topics_of(self, agent: AgentKey) -> Collection[str]:
        return self._by_agent.get(agent, {})

    def topics(self, scope: str, prefix: str) -> list[str]:
        searched = itertools.islice(self._by_scope.get(scope, {}), _TOPICS_SEARCHED)
        return [it[len(prefix) :] for it in searched if it.startswith(prefix)][:_TOPICS_LISTED]

    def of_scope(self, scope: str, prefix: str) -> Iterator[tuple[str, str, bytes]]:
        """Yield the rest of the topic, the alias and the value. Changes meanwhile are harmless."""
        for topic, entries in list(self._by_scope.get(scope, {}).items()):
            if topic.startswith(prefix):
                for alias, entry in list(entries.items()):
                    yield topic.removeprefix(prefix), alias, entry.value

    async def find(self, request: AnnouncementsRequest) -> FoundAnnouncements:
        topic = (request.scope, request.topic)
        if request.wait and self._answer(topic).tag == request.since:
            with added_to(self._waiters, topic, changed := asyncio.Event()):
                await wait_for(changed, request.wait)
        return self._answer(topic)

    def _answer(self, topic: _Topic) -> FoundAnnouncements:
        if (answer := self._answers.get(topic)) is None:
            entries = sorted(self._by_topic.get(topic, {}).items(), key=lambda it: it[1].revision)
            values = {alias: msgspec.Raw(entry.value) for alias, entry in entries}
            # The tag depends only on the contents, so every replica gives the same one.
            tag = hashlib.blake2b(msgspec.json.encode(values), digest_size=12).hexdigest()
            answer = FoundAnnouncements(values, tag)
            if values:
                self._answers[topic] = answer
        return answer

    def _on_key(self, names: list[str], entry: Entry | None) -> None:
        scope, alias, topic = names
        set_cell(self._by_agent, AgentKey(scope, alias), topic, entry)
        set_cell(self._by_topic, (scope, topic), alias, entry)
        set_cell(self._by_scope, scope, topic, self._by_topic.get((scope, topic)))
        self._answers.pop((scope, topic), None)
        for changed in self._waiters.get((scope, topic), ()):
            changed.set()
