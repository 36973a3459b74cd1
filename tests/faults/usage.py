"""Measures a process's use of the resources that can leak."""

from pathlib import Path
from typing import NamedTuple

import psutil


class Usage(NamedTuple):
    descriptors: int
    threads: int
    mappings: int
    private_kib: int

    @classmethod
    def of(cls, pid):
        process = psutil.Process(pid)
        memory = process.memory_info()
        mappings = Path(f"/proc/{pid}/maps").read_bytes().count(b"\n")
        private_kib = (memory.rss - memory.shared) // 1024
        return cls(process.num_fds(), process.num_threads(), mappings, private_kib)

    def growth_over(self, before, slack):
        """Describe each figure that has grown by more than its slack."""
        return [
            f"{name} grew from {old} to {new}"
            for name, old, new, allowed in zip(self._fields, before, self, slack, strict=True)
            if new > old + allowed
        ]
