"""From what was seen on all nodes to a verdict."""

import os
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from envkit.hang import places, rules
from envkit.hang.model import NodeView, Process, Rank
from envkit.hang.places import Doing, Place, is_stuck_waiting, is_working, waiting_share
from envkit.logs.timeouts import COLLECTIVE_MISMATCH
from envkit.rules import Check, Finding, Fix, Report, Rule
from envkit.rules.model import status_of
from envkit.rules.shared import JIT_STALE_LOCK, RANK_ABSENT
from envkit.wording import counted, first_few, ranges, ranks_text

_Key = TypeVar("_Key", bound=Hashable)
_MOST_GROUPS = 3
_FRAMES_SHOWN = 4
# A rank is slow if the others wait in this share of their samples, and it does in less than the rest.
_MOSTLY = 0.7
_NEXT_TIME = "envkit run --watch 10 -- COMMAND"


def judge(views: Sequence[NodeView], *, source: str, silent: Sequence[str] = (), is_whole: bool = True) -> Report:
    """Return the report. `silent` are the nodes that did not answer. Without `is_whole`, there may be unseen ranks."""
    ranks = [rank for view in views for rank in view.ranks]
    seconds = max((view.seconds for view in views), default=0.0)
    # A process that knows of no other rank is a helper, unless there is nothing else.
    runs = _grouped([rank for rank in ranks if rank.world_size > 1] or ranks, _run_of(ranks))
    judged = [_Run(own, seconds, is_whole and not silent, bool(silent)) for own in runs.values()]
    findings = [finding for run in judged for finding in run.findings()]
    unread = [rank for rank in ranks if not rank.process.stacks and not rank.process.has_ended]
    checks = [Check(name="nodes", status="skipped", reason=f"no answer from {first_few(silent)}")] if silent else []
    if not ranks:
        reason = "no Python program of yours is running there. The job may be starting or ending"
        checks.append(Check(name="progress", status="skipped", reason=reason))
    else:
        if unread:
            why = f"{ranks_text(rank.number for rank in unread)}: {unread[0].process.why_unread}"
            checks.append(
                Check(name="stacks", status="skipped", reason=f"{why}. To get them, start the job with {_NEXT_TIME}")
            )
        nodes = counted(len({rank.node for rank in ranks}), "node")
        seen = f"{counted(len(ranks), 'rank')} on {nodes}, sampled for {seconds:.0f} s"
        doubts = [doubt for run in judged if (doubt := run.doubt())]
        if doubts and status_of(findings) == "passed":
            checks.append(Check(name="progress", status="skipped", reason=f"{seen}; {doubts[0]}"))
        else:
            state = "the job is stuck" if status_of(findings) == "failed" else "the job is making progress"
            checks.append(Check(name="progress", status=status_of(findings), detail=f"{seen}; {state}"))
    return Report(command="hang", compared_with=(source,), checks=tuple(checks), findings=tuple(findings)).finished()


def _run_of(ranks: Sequence[Rank]) -> Callable[[Rank], str]:
    """Two trainings in one job each have a rank 0. Without such a clash, all ranks are taken to be of one."""
    has_clash = len({rank.number for rank in ranks}) < len(ranks)
    return lambda rank: rank.run if has_clash else ""


def _grouped(ranks: Iterable[Rank], key: Callable[[Rank], _Key]) -> dict[_Key, list[Rank]]:
    """Return the ranks by their keys, the smallest group first."""
    groups: dict[_Key, list[Rank]] = {}
    for rank in sorted(ranks, key=lambda rank: rank.number):
        groups.setdefault(key(rank), []).append(rank)
    return dict(sorted(groups.items(), key=lambda item: len(item[1])))


def _place(rank: Rank) -> Place:
    return places.place_of(rank, rank.process.stacks[0])


def _only_spins(rank: Rank) -> bool:
    process = rank.process
    return (
        process.cpu >= places.BUSY_CPU
        and process.bytes_moved < places.BUSY_BYTES
        and not (process.is_active or rank.busy_child)
    )


def _who(ranks: Sequence[Rank]) -> str:
    nodes = list(dict.fromkeys(rank.node for rank in ranks))
    return f"{ranks_text(rank.number for rank in ranks)} on {first_few(nodes)}"


def _verb(ranks: Sequence[Rank], one: str, many: str) -> str:
    return one if len(ranks) == 1 else many


def _where(process: Process) -> str:
    """Describe where a process is, as in: in load_shard, at data.py:88, waiting on /data/shard-3."""
    file = f", on the file {process.file}" if process.file else ""
    if not process.stacks:
        return f"in the kernel's {process.kernel_wait}{file}" if process.kernel_wait else f"running{file}"
    site = places.own_frame(process.stacks[0].frames)
    function = "the top level" if site.function == "<module>" else site.function
    return f"in {function}, at {os.path.basename(site.file)}:{site.line}{file}"


def _waits(ranks: Sequence[Rank]) -> list[str]:
    """Return a sentence for each group of ranks that wait in the same place, the largest first."""
    groups = list(_grouped(ranks, _place).items())[::-1]
    sentences = []
    for place, group in groups[:_MOST_GROUPS]:
        who = (
            ranks_text([group[0].number])
            if len(group) == 1
            else f"{len(group):,} ranks ({ranges(r.number for r in group)})"
        )
        what = f"for the GPU in {place.call}" if place.doing is Doing.GPU else f"in {place.call}"
        site = f"{os.path.basename(place.site.file)}:{place.site.line}"
        sentences.append(f"{who} {_verb(group, 'waits', 'wait')} {what}, at {site}")
    if rest := sum(len(group) for _, group in groups[_MOST_GROUPS:]):
        sentences.append(f"{counted(rest, 'more rank')} wait in {counted(len(groups) - _MOST_GROUPS, 'other place')}")
    return sentences


def _evidence(process: Process) -> tuple[str, ...]:
    """Return the frames from the user's own line inwards, without the middle of a long run."""
    frames = process.stacks[0].frames if process.stacks else ()
    inner = frames[: frames.index(places.own_frame(frames)) + 1] if frames else ()
    lines = [f"{frame.function} ({frame.file.rpartition('-packages/')[2]}:{frame.line})" for frame in reversed(inner)]
    if len(lines) > _FRAMES_SHOWN:
        return (*lines[: _FRAMES_SHOWN - 2], "...", lines[-1])
    return tuple(lines) if lines[1:] else ()


@dataclass
class _Run:
    """The ranks of one training."""

    ranks: Sequence[Rank]
    seconds: float
    # Every node was seen, so a rank that is not among these has no process.
    is_whole: bool
    has_silent_nodes: bool

    @cached_property
    def _alive(self) -> list[Rank]:
        return [rank for rank in self.ranks if not rank.process.has_ended]

    @cached_property
    def _waiting(self) -> list[Rank]:
        known = [rank for rank in self._alive if is_stuck_waiting(rank) and not rank.process.is_stopped]
        # A thread that waits for a GPU spins, and it can do so in any call. If most ranks spin on one line while some
        # other rank is not waiting, they are waiting for that one.
        unmoved = [
            rank
            for rank in self._alive
            if rank.uses_gpu and len(rank.process.stacks) == 1 and not waiting_share(rank) and _only_spins(rank)
        ]
        most = max(_grouped(unmoved, _place).values(), key=len, default=[])
        return known + most if len(self._alive) / 2 <= len(known + most) < len(self._alive) else known

    @cached_property
    def _working(self) -> list[Rank]:
        waiting = {id(rank) for rank in self._waiting}
        return [rank for rank in self._alive if id(rank) not in waiting and is_working(rank)]

    @cached_property
    def _idle(self) -> list[Rank]:
        """The ranks that neither work nor wait for others."""
        others = {id(rank) for rank in (*self._waiting, *self._working)}
        return [rank for rank in self._alive if id(rank) not in others]

    @cached_property
    def _missing(self) -> list[int]:
        expected = range(max(rank.world_size for rank in self.ranks))
        return sorted({*expected, *(rank.number for rank in self.ranks)} - {rank.number for rank in self._alive})

    def doubt(self) -> str | None:
        """Return why progress is not proven although nothing was found stuck, or None if it is."""
        if not self._alive:
            return "the job has ended"
        if any(not rank.process.stacks for rank in self._alive):
            return "ranks use the CPU, but that proves nothing without their stacks: NCCL spins while it waits"
        if self._missing and not any(rank.process.waits_ended for rank in self._alive):
            return f"{ranks_text(self._missing)} not seen"
        if self._waiting:
            return "not stuck, but no collective finished meanwhile"
        if not any(
            rank.process.waits_ended or rank.process.is_active or rank.process.moves > 1 for rank in self._alive
        ):
            return "not stuck, but each rank stayed in one long call"
        return None

    def findings(self) -> list[Finding]:
        if stopped := [rank for rank in self._alive if rank.process.is_stopped]:
            return [self._stopped(stopped, stopped[0].process, "is", "are")]
        if self._missing and self.is_whole and self._alive and not self._working:
            return [self._dead()]
        if self._working:
            return self._slow()
        if self._idle:
            return self._stuck_outside_collectives()
        return [self._stuck_in_collectives()] if self._waiting else []

    def _finding(
        self, rule: Rule, culprits: Sequence[Rank], message: str, fix: Fix, process: Process | None = None
    ) -> Finding:
        process = process or culprits[0].process
        site = places.own_frame(process.stacks[0].frames) if process.stacks else None
        named = {id(rank) for rank in culprits}
        return rule.finding(
            subject=_who(culprits),
            message=message[0].upper() + message[1:],
            fix=fix,
            file=site.file if site else None,
            line=site.line if site else None,
            evidence=_evidence(process),
            symptoms=tuple(_waits([rank for rank in self._waiting if id(rank) not in named])),
            nodes=tuple(dict.fromkeys(rank.node for rank in culprits)),
        )

    @property
    def _long(self) -> str:
        return f"{self.seconds:.0f} s"

    def _stopped(self, ranks: Sequence[Rank], process: Process, one: str, many: str) -> Finding:
        message = f"{_who(ranks)} {_verb(ranks, one, many)} stopped by a signal or a debugger, {_where(process)}."
        fix = Fix.run("kill", "-CONT", str(process.pid), intro=f"on {ranks[0].node}")
        return self._finding(rules.RANK_STOPPED, ranks, message, fix, process)

    def _dead(self) -> Finding:
        return rules.RANK_DEAD.finding(
            subject=ranks_text(self._missing),
            message=f"No process is left of {ranks_text(self._missing)}, and no other rank has moved for {self._long}.",
            fix=Fix.say("cancel the job, and run envkit explain on its log"),
            symptoms=tuple(_waits(self._waiting)),
        )

    def _slow(self) -> list[Finding]:
        read = [rank for rank in self._alive if rank.process.stacks]
        if self._waiting and len(read) == len(self._alive):
            slow = [rank for rank in self._working if not waiting_share(rank)] or self._working
            how = f"The others have waited for all of {self._long}"
        else:
            sampled = [rank for rank in read if places.sample_count(rank) >= places.FEWEST_SAMPLES]
            slow = [rank for rank in sampled if waiting_share(rank) < 1 - _MOSTLY]
            waiting = [rank for rank in sampled if waiting_share(rank) >= _MOSTLY]
            if not slow or len(slow) > len(waiting) or len(slow) + len(waiting) < _MOSTLY * len(self._alive):
                return []
            how = f"The others wait {sum(map(waiting_share, waiting)) / len(waiting):.0%} of the time"
        running = f", running {slow[0].busy_child}" if slow[0].busy_child else ""
        message = (
            f"{_who(slow)} {_verb(slow, 'is', 'are')} not stuck, and mostly {_where(slow[0].process)}{running}. {how}."
        )
        return [
            self._finding(
                rules.RANK_SLOW,
                slow,
                message,
                Fix.say("unless this is a save or a compile, look at that line and at that node"),
            )
        ]

    def _stuck_outside_collectives(self) -> list[Finding]:
        if any(not rank.process.stacks for rank in self._idle):
            return [self._without_stacks()]
        groups = list(_grouped(self._idle, lambda rank: (_place(rank).doing, _place(rank).site)).values())
        # A rank that holds the lock is the cause, and those that wait for it are not.
        groups = [group for group in groups if _place(group[0]).doing is not Doing.BUILD_LOCK] or groups
        if len(groups) > _MOST_GROUPS:
            groups[_MOST_GROUPS - 1 :] = [[rank for group in groups[_MOST_GROUPS - 1 :] for rank in group]]
        if not self._waiting and groups[1:] and len(groups[-1]) > len(self._alive) / 2:
            # Most ranks are in one place. They wait there for the others, in a way that envkit does not know.
            self._waiting = groups.pop()
        return [self._idle_group(group) for group in groups]

    def _idle_group(self, group: Sequence[Rank]) -> Finding:
        rank, doing = group[0], _place(group[0]).doing
        if doing is Doing.BUILD_LOCK:
            message = (
                f"{_who(group)} {_verb(group, 'waits', 'wait')} for the lock of an op's build, {_where(rank.process)}. "
                "Nothing in this job is compiling, so a build that was killed has probably left the lock behind."
            )
            locks = sorted({path for one in group for path in one.build_locks})[:_MOST_GROUPS]
            intro = "unless another job is building this op"
            fix = (
                Fix.run("rm", *locks, intro=intro)
                if locks
                else Fix.say(f"{intro}, delete the file named lock in its build folder")
            )
            return self._finding(JIT_STALE_LOCK, group, message, fix)
        if doing is Doing.LOADER:
            return self._loader(group)
        is_at = f"{_who(group)} {_verb(group, 'is', 'are')} {_where(rank.process)}, "
        is_at += f"and {_verb(group, 'has', 'have')} done nothing for {self._long}."
        fix = Fix.say(
            "find what that line waits for. If such a wait is normal there, give --seconds or --watch more time"
        )
        return self._finding(RANK_ABSENT if self._waiting else rules.JOB_STALLED, group, is_at, fix)

    def _loader(self, group: Sequence[Rank]) -> Finding:
        rank = group[0]
        if stopped := [worker for worker in rank.workers if worker.is_stopped]:
            return self._stopped(group, stopped[0], "has a loader's worker that is", "have a loader's worker that is")
        stuck = [
            worker
            for worker in rank.workers
            if worker.stacks
            and any(frame.function == "_worker_loop" for frame in worker.stacks[0].frames)
            and not places.is_idle_worker(worker)
        ]
        message = f"{_who(group)} {_verb(group, 'waits', 'wait')} for a batch, {_where(rank.process)}."
        if stuck:
            message += f" The loader's worker, process {stuck[0].pid}, is {_where(stuck[0])}, "
            message += f"and has done nothing for {self._long}."
        else:
            message += f" No worker of the loader has done anything for {self._long}."
        fix = Fix.say("find what the worker waits for. DataLoader(timeout=600) turns such a wait into an error")
        return self._finding(rules.LOADER_STUCK, group, message, fix, stuck[0] if stuck else None)

    def _without_stacks(self) -> Finding:
        """Judge by /proc alone. A rank that waits in gloo sleeps on a futex, so any other stands out."""
        odd = [rank for rank in self._idle if "futex" not in rank.process.kernel_wait]
        if not self._waiting and len(odd) == len(self._alive):
            odd = next(iter(_grouped(odd, lambda rank: rank.process.kernel_wait).values()))
        odd = odd or self._idle
        message = f"No rank has used the CPU or moved data for {self._long}. "
        message += f"R{_who(odd)[1:]} {_verb(odd, 'is', 'are')} {_where(odd[0].process)}"
        message += ", unlike the others." if len(odd) < len(self._alive) else "."
        return self._finding(
            rules.JOB_STALLED, odd, message, Fix.say(f"to see the Python line, start the job with {_NEXT_TIME}")
        )

    def _stuck_in_collectives(self) -> Finding:
        groups = _grouped(self._waiting, _place)
        if self._missing:
            return RANK_ABSENT.finding(
                severity=None if self.has_silent_nodes else "warning",
                subject=ranks_text(self._missing),
                message=f"The others have waited for {self._long}. Not seen: {ranks_text(self._missing)}.",
                fix=Fix.say("look at the other nodes. envkit hang JOB_ID looks at all of them"),
                symptoms=tuple(_waits(self._waiting)),
            )
        shared = frozenset.intersection(*(place.saves for place in groups))
        saving = [rank for rank in self._waiting if _place(rank).saves - shared]
        if 0 < len(saving) <= len(self._waiting) / 2:
            message = (
                f"{_who(saving)} {_verb(saving, 'is', 'are')} saving, {_where(saving[0].process)}, and "
                f"{_verb(saving, 'waits', 'wait')} there in {_place(saving[0]).call}. The others are not in the save."
            )
            return self._finding(
                rules.SAVE_ON_SOME_RANKS,
                saving,
                message,
                Fix.say("call the save on every rank, and not only on rank 0"),
            )
        if len(groups) == 1:
            message = f"{_waits(self._waiting)[0]}. No rank is late, and nothing has moved for {self._long}."
            return self._finding(
                rules.COLLECTIVE_STUCK,
                self._waiting,
                message,
                Fix.say("test the same nodes with envkit cluster, and rerun with NCCL_DEBUG=INFO"),
            )
        fewest, *_, most = groups.values()
        # With no majority, neither side can be called the wrong one.
        odd = (
            self._waiting
            if len(fewest) == len(most)
            else [r for group in groups.values() if len(group) < len(most) for r in group]
        )
        message = f"The ranks wait in different places, and none has moved for {self._long}: {'; '.join(_waits(odd))}."
        if any(place.doing is Doing.GPU for place in groups):
            message += (
                " A rank that waits for its GPU may also have a faulty one. The flight recorder's dumps show which."
            )
        fix = Fix.say("make every rank call the same collectives in the same order")
        return self._finding(COLLECTIVE_MISMATCH, odd, message, fix, fewest[0].process)
