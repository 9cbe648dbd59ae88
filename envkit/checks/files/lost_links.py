"""An environment that was copied by a tool that leaves out symbolic links."""

from collections.abc import Iterator

from envkit.checks.discovery import Context, static_rule
from envkit.checks.files.damage import FILE_MISSING
from envkit.checks.topics import named
from envkit.rules import Clues, Finding, Fix
from envkit.wording import counted, first_few

_FEWEST_PACKAGES = 3


# This runs before the findings about single packages, which then become its symptoms.
@static_rule(order=5)
def check_lost_links(context: Context) -> Iterator[Finding]:
    disk, prefix = context.facts.disk, context.facts.inventory.prefix
    gone = {item.path for _, items in disk.damage for item in items if item.fault == "missing"}
    if not gone:
        return
    links = ((file.path, package) for package, files in disk.recorded for file in files if file.kind == "link")
    lost = {path: package for path, package in links if path in gone}
    packages = list(dict.fromkeys(lost.values()))
    is_mostly_links = len(lost) * 2 > len(gone)
    if len(packages) < _FEWEST_PACKAGES or not is_mostly_links:
        return
    examples = first_few([path.removeprefix(f"{prefix}/") for path in lost])
    yield FILE_MISSING.finding(
        subject="symbolic links",
        message=f"{counted(len(lost), 'symbolic link')} of {counted(len(packages), 'package')} are gone: {examples}. "
        "The environment was probably copied by a tool that leaves links out.",
        fix=Fix.say("copy it again with cp -a, rsync -a or tar").otherwise(context.fixes.sync()),
        clues=Clues(explains=named(*(name for package in packages for name in package.topics))),
    )
