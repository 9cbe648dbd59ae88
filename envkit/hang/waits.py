"""Following the waits in flight-recorder dumps, across process groups, to the ranks that all others wait for.

A rank is held up by its oldest operation that has not finished. That operation waits for the members of its group that
have not started it. A rank is a cause, and not a victim, if it is waited for and has no such reason to wait itself.
"""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from envkit.hang import places, rules
from envkit.hang.dump_file import Dump, Group, Operation
from envkit.logs.timeouts import COLLECTIVE_MISMATCH
from envkit.rules import Check, Finding, Fix, Rule
from envkit.rules.shared import RANK_ABSENT
from envkit.wording import counted, ranges, ranks_text

_MOST_GROUPS = 4
_DEFAULT_GROUP = "default_pg"
# In the other collectives, the ranks may pass tensors of different sizes.
_NEEDS_EQUAL_SIZES = re.compile(r"all_?reduce|broadcast|reduce$|reduce_scatter_base|all_gather_base")


@dataclass(frozen=True)
class _Standing:
    """Where the members of a group are, in relation to one of its collectives."""

    not_started: list[int]
    finished: list[int]


def judge_dumps(dumps: Mapping[int, Dump], faults: Mapping[int, str]) -> tuple[Check, list[Finding]]:
    waits = _Waits(dumps)
    read = counted(len(dumps), "dump") + (f", and {len(faults):,} that cannot be read" if faults else "")
    if finding := waits.finding():
        return Check(name="dumps", status="failed", detail=read), [finding]
    if not any(dump.operations for dump in dumps.values()):
        reason = f"{read}, with no collective in them. Set TORCH_FR_BUFFER_SIZE=2000, or use envkit run --watch"
        return Check(name="dumps", status="skipped", reason=reason), []
    if absent := sorted({*waits.all_ranks, *faults} - dumps.keys()):
        reason = f"{read}. No rank in them was waiting, but there is none of {ranks_text(absent)}"
        return Check(name="dumps", status="skipped", reason=reason), []
    return Check(name="dumps", status="passed", detail=f"{read}; every collective had finished"), []


class _Waits:
    def __init__(self, dumps: Mapping[int, Dump]) -> None:
        self._dumps = dumps
        self._standings: dict[tuple[str, int], _Standing] = {}

    @cached_property
    def _groups(self) -> dict[str, Group]:
        groups: dict[str, Group] = {}
        for dump in self._dumps.values():
            for name, group in dump.groups.items():
                if name not in groups or (group.members and not groups[name].members):
                    groups[name] = group
        return groups

    @cached_property
    def _members(self) -> dict[str, list[int]]:
        """The ranks of each group. Where they are not recorded, they are those that have used the group."""
        members = {name: list(map(int, re.findall(r"\d{1,7}", group.members))) for name, group in self._groups.items()}
        unknown = {name for name, ranks in members.items() if not ranks}
        for rank, dump in self._dumps.items():
            for name in unknown & dump.groups.keys():
                members[name].append(rank)
        for name in unknown:
            if self._groups[name].description == _DEFAULT_GROUP:
                members[name] = list(range(max(self._dumps) + 1))
        return members

    @cached_property
    def all_ranks(self) -> set[int]:
        return {rank for ranks in self._members.values() for rank in ranks}

    def _standing(self, rank: int, operation: Operation) -> _Standing:
        key = (operation.group, operation.sequence)
        if key not in self._standings:
            own = self._dumps[rank].groups[operation.group]
            not_started, finished = [], []
            for member in self._members[operation.group]:
                dump = self._dumps.get(member)
                group = dump.groups.get(operation.group) if dump else None
                if group and group.started is not None:
                    has_started = group.started >= operation.sequence
                    has_finished = (group.finished or 0) >= operation.sequence
                else:
                    # A dump may hold only unfinished operations. Its counters then have no group's name, but most
                    # ranks give a group the same number. No member can have finished more than this rank started.
                    last = dump.finished_by_id.get(own.local_id, -1) if dump and own.local_id is not None else -1
                    has_started = has_finished = operation.sequence <= last <= (own.started or 0)
                if has_finished:
                    finished.append(member)
                elif not has_started:
                    not_started.append(member)
            self._standings[key] = _Standing(not_started, finished)
        return self._standings[key]

    @cached_property
    def _held_by(self) -> dict[int, Operation]:
        """For each rank that waits: its oldest unfinished operation."""
        held = {}
        for rank, dump in self._dumps.items():
            for operation in dump.operations:
                # gloo marks an operation as done when it times out, but one that a member never started did not finish.
                is_gloo_timeout = (
                    operation.is_done
                    and operation.peer is None
                    and any(
                        self._is_behind(other, operation) for other in self._standing(rank, operation).not_started[:8]
                    )
                )
                if not operation.is_done or is_gloo_timeout:
                    held[rank] = operation
                    break
        return held

    def _is_behind(self, rank: int, operation: Operation) -> bool:
        group = self._dumps[rank].groups.get(operation.group) if rank in self._dumps else None
        return bool(group and group.started is not None and not self._groups[operation.group].members.strip("[]"))

    def finding(self) -> Finding | None:
        if not self._held_by:
            return None
        awaited: set[int] = set()
        seen: set[tuple[str, int]] = set()
        left_behind = []
        for rank, operation in self._held_by.items():
            if operation.peer is not None:
                awaited.update(self._members[operation.group][operation.peer : operation.peer + 1])
                continue
            standing = self._standing(rank, operation)
            if standing.finished and not standing.not_started and not operation.is_done:
                left_behind.append(rank)
            elif (operation.group, operation.sequence) not in seen:
                seen.add((operation.group, operation.sequence))
                awaited.update(standing.not_started)
        absent = sorted(awaited - self._held_by.keys())
        if not absent and not left_behind and not any(group.members.strip("[]") for group in self._groups.values()):
            # gloo's dumps do not show a member that has never used its group.
            absent = sorted(self._dumps.keys() - self._held_by.keys())
        return self._absent(absent, left_behind) if absent or left_behind else self._deadlock(bool(awaited))

    def _absent(self, absent: Sequence[int], left_behind: Sequence[int]) -> Finding:
        sentences = []
        if silent := [rank for rank in absent if rank not in self._dumps]:
            sentences.append(f"There is no dump of {ranks_text(silent)}, which had died or could not write one.")
        if late := [rank for rank in absent if rank in self._dumps]:
            last = self._dumps[late[0]].operations[-1:]
            after = f" The last one of rank {late[0]} was {self._describe(last[0])}." if last else ""
            who = ranks_text(late).capitalize()
            sentences.append(f"{who} never started the collective that others wait in, and had none under way.{after}")
        if left_behind:
            sentences.append(
                f"{ranks_text(left_behind).capitalize()} never finished a collective that other members of the "
                f"group did finish, which points to the GPU or its link. For rank {left_behind[0]} that is "
                f"{self._describe(self._held_by[left_behind[0]])}."
            )
        advice = ["read those ranks' own lines in the log"]
        advice += ["test their nodes with envkit cluster --thorough"] if left_behind else []
        advice += ["in a job that still runs, envkit hang JOB_ID shows the line that they are on"] if late else []
        return self._finding(RANK_ABSENT, [*absent, *left_behind], " ".join(sentences), Fix.say(*advice))

    def _deadlock(self, is_a_cycle: bool) -> Finding:
        """Every rank that is waited for waits itself."""

        def call(operation: Operation) -> tuple[object, ...]:
            sizes = operation.sizes if _NEEDS_EQUAL_SIZES.match(operation.name) else ""
            return (operation.group, operation.sequence, operation.name, sizes)

        by_collective: dict[tuple[str, int], list[int]] = {}
        for rank, operation in self._held_by.items():
            if operation.peer is None:
                by_collective.setdefault((operation.group, operation.sequence), []).append(rank)
        # Members that have all arrived at the same collective wait for nobody. Whatever else waits, waits for them.
        met = [
            ranks
            for ranks in by_collective.values()
            if not self._standing(ranks[0], self._held_by[ranks[0]]).not_started
        ]
        unequal = [ranks for ranks in met if len({call(self._held_by[rank]) for rank in ranks}) > 1]
        whole = [ranks for ranks in met if len(ranks) == len(self._members[self._held_by[ranks[0]].group])]
        if not unequal and (whole or not is_a_cycle):
            stuck = [rank for ranks in whole for rank in ranks] or list(self._held_by)
            message = f"All members had started {self._describe(self._held_by[stuck[0]])}, and none finished it."
            return self._finding(
                rules.COLLECTIVE_STUCK, stuck, message, Fix.say("test those ranks' nodes with envkit cluster")
            )
        involved = unequal[0] if unequal else list(self._held_by)
        (usual, most), *others = Counter(call(self._held_by[rank]) for rank in involved).most_common()
        is_tie = not others or others[0][1] == most
        odd = [rank for rank in involved if is_tie or call(self._held_by[rank]) != usual]
        message = f"The ranks wait for each other in different collectives: {'; '.join(self._waits(odd))}."
        return self._finding(
            COLLECTIVE_MISMATCH,
            odd,
            message,
            Fix.say("make every rank call the same collectives in the same order, with tensors of the same size"),
        )

    def _finding(self, rule: Rule, culprits: Sequence[int], message: str, fix: Fix) -> Finding:
        first = min(culprits)
        operations = (
            [self._held_by[first]]
            if first in self._held_by
            else self._dumps[first].operations[-1:]
            if first in self._dumps
            else []
        )
        site = places.own_frame(operations[0].frames) if operations and operations[0].frames else None
        return rule.finding(
            subject=ranks_text(culprits),
            message=message,
            fix=fix,
            file=site.file if site else None,
            line=site.line if site else None,
            symptoms=tuple(self._waits(sorted(self._held_by.keys() - set(culprits)))),
        )

    def _describe(self, operation: Operation) -> str:
        description = self._groups[operation.group].description
        group = "the default group" if description == _DEFAULT_GROUP else f"group {operation.group}"
        group += f" ({description})" if description not in ("", _DEFAULT_GROUP, "undefined") else ""
        site = places.own_frame(operation.frames) if operation.frames else None
        at = f", at {os.path.basename(site.file)}:{site.line}" if site else ""
        sizes = f" of {operation.sizes}" if operation.sizes else ""
        return f"{operation.name}{sizes}, number {operation.sequence} of {group}{at}"

    def _waits(self, ranks: Sequence[int]) -> list[str]:
        """Return a sentence for each of the largest groups of ranks that wait in the same operation."""
        groups: dict[tuple[object, ...], list[int]] = {}
        for rank in ranks:
            operation = self._held_by[rank]
            groups.setdefault((operation.group, operation.sequence, operation.name, operation.sizes), []).append(rank)
        largest = sorted(groups.values(), key=len, reverse=True)
        sentences = [
            f"{ranks_text(group)} {'waits' if len(group) == 1 else 'wait'} in {self._describe(self._held_by[group[0]])}"
            for group in largest[:_MOST_GROUPS]
        ]
        if rest := [rank for group in largest[_MOST_GROUPS:] for rank in group]:
            sentences.append(f"{counted(len(rest), 'more rank')} ({ranges(rest)}) wait in other collectives")
        return sentences
