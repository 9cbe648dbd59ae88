"""Ten times the packages, files or log lines."""

import tempfile
from pathlib import Path

from benchmarks._common import alternate, installed_envkit, table
from benchmarks.explain_speed import write_log
from tests.fakes import Records


def packages(folder, count):
    records = Records(folder)
    for number in range(count):
        records.conda(f"c{number}", "1", depends=[f"c{number // 2} >=1"], provides=f"c{number}")
        records.pip(f"p{number}", "1", requires=[f"p{number // 2}>=1"])
    pins = [
        *(f"- c{number}=1=h1_0" for number in range(count)),
        "- pip:",
        *(f"  - p{number}==1" for number in range(count)),
    ]
    (folder / "lock.yml").write_text("\n".join(["dependencies:", *pins]))
    return installed_envkit("diff", folder / "lock.yml", "--prefix", folder, "--only", "packages,files")


def files(folder, count):
    records = Records(folder)
    for number in range(20):
        records.conda(f"c{number}", "1", files={f"share/c{number}/{n % 50}/{n}": "x" for n in range(count // 20)})
    return installed_envkit("doctor", "--prefix", folder, "--only", "files")


def lines(folder, count):
    folder.mkdir()
    return installed_envkit("explain", write_log(folder / "log", count * 100))


def main():
    rows = []
    for make, count in ((packages, 500), (files, 20_000), (lines, 500_000)):
        with tempfile.TemporaryDirectory() as folder:
            times = alternate({size: make(Path(folder, str(size)), size) for size in (count, count * 10)}, runs=3)
        small, large = (seconds for seconds, _ in times.values())
        rows.append((f"{count:,} {make.__name__}", f"{small:.2f}", f"{large:.2f}", f"{large / small:.1f}"))
    table(("Input", "Seconds", "With ten times as many", "Ratio"), *rows)


if __name__ == "__main__":
    main()
