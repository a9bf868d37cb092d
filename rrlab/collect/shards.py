"""Partitioning of a workload into shards, one for each device."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from rrlab.errors import InputError
from rrlab.storage.hashing import hash_value
from rrlab.workloads.requests import Request

_SHARD_PATTERN = re.compile(r"\s*(?P<number>\d{1,6})\s*/\s*(?P<count>[1-9]\d{0,5})\s*")


@dataclass(frozen=True)
class Shard:
    """Shard `number` of `count`, numbered from 1."""

    number: int
    count: int

    def __str__(self) -> str:
        return f"{self.number}/{self.count}"

    def select_requests(self, requests: list[Request]) -> list[Request]:
        """Return the requests of this shard.

        Whole groups are assigned by a hash of their names, so a change to the workload moves no other request.
        """
        return [request for request in requests if self._compute_shard_number(request) == self.number]

    def _compute_shard_number(self, request: Request) -> int:
        group_hash = int(hash_value(request.source_group), 16)
        return group_hash % self.count + 1


def parse_shard(text: str) -> Shard:
    """Parse "I/N". Shard 0 is shard N, so that a job array may count from either 0 or 1.

    Raises:
        InputError: `text` has another form, or I exceeds N.
    """
    match = _SHARD_PATTERN.fullmatch(text)
    if not match or int(match["number"]) > int(match["count"]):
        raise InputError(f"--shard: {text!r} is not I/N with I at most N, as in 2/4")
    count = int(match["count"])
    return Shard(int(match["number"]) or count, count)


def list_shards(count: int) -> list[Shard]:
    """Return all shards of a partition into `count`."""
    return [Shard(number, count) for number in range(1, count + 1)]


def find_missing_shards(shards: Iterable[Shard]) -> list[Shard]:
    """Return the shards that would complete every partition to which one of `shards` belongs."""
    present_shards = set(shards)
    missing_shards = []
    for count in sorted({shard.count for shard in present_shards}):
        missing_shards += [shard for shard in list_shards(count) if shard not in present_shards]
    return missing_shards
