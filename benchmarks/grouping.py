"""1,000 simulated node reports, from the wire to one screen."""

import time

import msgspec

from envkit import Check, Finding, Report, render
from envkit.cluster import grouping, wire
from envkit.locks.snapshot import Entry, Snapshot


def message(number):
    """One node in a hundred has an old driver, and every seventh some other small package."""
    packages = tuple(
        Entry("pip", f"package{n}", "2" if number % 7 == 0 and n == number % 200 else "1", hashes=(f"sha256:{n:064}",))
        for n in range(200)
    )
    host = {"driver": "535" if number % 100 == 17 else "550"}
    findings = (Finding(rule="shm-too-small", subject="/dev/shm", message="It has 64 MiB."),) * (number == 404)
    report = Report(
        command="doctor", checks=(Check(name="host", status="failed" if findings else "passed"),), findings=findings
    )
    snapshot = Snapshot(platform="linux-64", python="3.11", packages=packages, host=host)
    return {"report": msgspec.json.decode(msgspec.json.encode(report)), "snapshot": msgspec.to_builtins(snapshot)}


def main():
    lines = [line for number in range(1000) for line in wire.pack(f"node{number:04}", message(number))]
    started = time.perf_counter()
    answers = dict(filter(None, map(wire.Unpacker().feed, lines)))
    reports = {node: msgspec.convert(answer["report"], Report) for node, answer in answers.items()}
    snapshots = {node: msgspec.convert(answer["snapshot"], Snapshot) for node, answer in answers.items()}
    findings = (*grouping.merged_findings(reports), *grouping.odd_ones(snapshots))
    text = render(
        Report(command="cluster", checks=tuple(grouping.merged_checks(reports)), findings=findings).finished()
    )
    print(f"{text}\n{len(answers):,} nodes in {time.perf_counter() - started:.1f} s, on {text.count(chr(10))} lines\n")


if __name__ == "__main__":
    main()
