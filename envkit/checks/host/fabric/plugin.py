"""NCCL's network plugin: that it is there, loads, fits this NCCL, and gets the site's libfabric.

NCCL loads a plugin only when it has a GPU. So these rules ask the dynamic loader, and read the two libraries.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from envkit.checks.discovery import Context, static_rule
from envkit.checks.facts import Facts
from envkit.checks.linking.library_names import DRIVER_LIBRARY
from envkit.checks.site_modules import load_modules
from envkit.environment.elf import constant_data, exported_names, needed_by
from envkit.environment.loader import Trace, trace
from envkit.rules import Finding, Fix, Severity
from envkit.rules.shared import NCCL_PLUGIN_FAILED
from envkit.wording import first_few

_DEFAULT_PLUGIN = "libnccl-net.so"
# aws-ofi-nccl installs this name, and a link with the default name unless it was told not to.
_OFI_PLUGIN = "libnccl-net-ofi.so"
_LIBFABRIC = "libfabric.so.1"
_INTERFACE = re.compile(r"ncclNetPlugin_v(\d+)")
_RELEASE = re.compile(r"NCCL version (\d+)\.(\d+)")
# From these releases, NCCL_NET_PLUGIN may be a file's name or path, and may be a list.
_TAKES_FILE_NAMES, _TAKES_LISTS = (2, 21), (2, 27)
_BUILT_IN_NETWORKS = ("ib", "socket")


@static_rule(order=30)
def check_network_plugin(context: Context) -> Iterator[Finding]:
    facts = context.facts
    network = facts.nccl_settings.get("NCCL_NET", "").lower()
    if not facts.nccl_library or network in _BUILT_IN_NETWORKS or not (facts.fabric or facts.asks_for_nccl_plugin):
        return
    judge = _PluginJudge(facts, facts.nccl_library)
    verdicts = [judge.fault_of(path) for path in judge.find_plugins()]
    if not verdicts:
        verdicts = [judge.absence()]
    # NCCL takes the first plugin of the list that works.
    if all(verdicts) and verdicts[0]:
        yield verdicts[0]


class _PluginJudge:
    def __init__(self, facts: Facts, nccl: str) -> None:
        self._facts = facts
        self._constants = constant_data(nccl)
        release = _RELEASE.search(self._constants)
        self._release = (int(release[1]), int(release[2])) if release else _TAKES_LISTS
        self._nccl = f"NCCL {release[1]}.{release[2]}" if release else nccl
        self._network = facts.nccl_settings.get("NCCL_NET")
        self._is_needed = bool(facts.fabric and facts.fabric.needs_plugin)
        self._setting = facts.nccl_settings.get("NCCL_NET_PLUGIN", "")

    def find_plugins(self) -> list[str]:
        """Return the path of each plugin that NCCL would try and that exists."""
        found = (next(filter(None, map(self._locate, names)), None) for names in self._names_to_try())
        return [path for path in found if path]

    def _names_to_try(self) -> list[list[str]]:
        if not self._setting:
            return [[_DEFAULT_PLUGIN]]
        if self._setting.lower() == "none":
            return []
        values = self._setting.split(",") if self._release >= _TAKES_LISTS else [self._setting]
        if self._release < _TAKES_FILE_NAMES:
            return [[f"libnccl-net-{value}.so"] for value in values]
        return [[value] if "/" in value else [value, f"libnccl-net-{value}.so"] for value in filter(None, values)]

    def _locate(self, name: str) -> str | None:
        if "/" in name:
            return os.path.abspath(name) if os.path.exists(name) else None
        if path := self._trace([name]).loaded.get(name):
            return path
        # The loader does not list a file that it refuses, such as one that is cut short.
        folders = self._facts.variables.get("LD_LIBRARY_PATH", "").split(":")
        return next(filter(os.path.isfile, (f"{folder}/{name}" for folder in folders if folder)), None)

    def _trace(self, roots: list[str], python: Path | None = None) -> Trace:
        target = self._facts.target
        return trace(python or target.python, target.prefix, roots, self._facts.variables)

    def absence(self) -> Finding | None:
        is_turned_off = self._setting.lower() == "none"
        if not self._network and (is_turned_off or not (self._is_needed or self._setting)):
            return None
        names = [name for names in self._names_to_try() for name in names]
        problem = f"NCCL would not find its network plugin, {' or '.join(names)}."
        fix = Fix.say("load the site's module for NCCL's network plugin, which is often called aws-ofi-nccl")
        if is_turned_off:
            problem, fix = "NCCL_NET_PLUGIN=none turns NCCL's network plugin off.", Fix.unset("NCCL_NET_PLUGIN")
        elif unloaded := load_modules(self._facts, self._facts.site.modules):
            fix = unloaded
        elif self._locate(_OFI_PLUGIN):
            fix = Fix.export("NCCL_NET_PLUGIN", "ofi")
        elif not self._is_needed:
            fix = fix.otherwise(Fix.unset("NCCL_NET", "NCCL_NET_PLUGIN"))
        # A job on one node needs no plugin, and someone who has not set one up may never use more.
        has_other_nodes = self._facts.variables.get("SLURM_JOB_NUM_NODES", "1") != "1"
        return self._finding(None, problem, fix, is_certain=has_other_nodes or bool(self._setting))

    def fault_of(self, plugin: str) -> Finding | None:
        # torch has loaded its own libraries, such as libcudart, by the time that NCCL opens the plugin.
        of_torch = self._facts.linking.job.loaded if self._facts.linking else {}
        loaded = [of_torch[name] for name in needed_by(plugin) if name in of_torch and name != _LIBFABRIC]
        traced = self._trace([*loaded, plugin])
        return (
            self._displaced_libfabric(plugin, traced)
            or self._does_not_load(plugin, traced)
            or self._wrong_interface(plugin)
            or self._displaced_by_mpi4py(plugin, traced)
        )

    def _does_not_load(self, plugin: str, traced: Trace) -> Finding | None:
        absent = sorted(name for name in traced.absent if not DRIVER_LIBRARY.match(name))
        undefined = [symbol.symbol for symbol in traced.undefined if symbol.file == plugin]
        fix = Fix.say("use a build of the plugin for this machine, and load the modules that it was built with")
        if plugin in traced.not_preloaded:
            cause = traced.not_preloaded[plugin]
        elif traced.failure:
            cause = f"the dynamic loader {traced.failure.ending}"
        elif absent:
            cause = f"it needs {first_few(absent)}, which the dynamic loader does not find"
            fix = Fix.say(f"load the module that provides {absent[0]}")
        elif traced.missing_versions:
            file, version, library = traced.missing_versions[0]
            cause = f"{os.path.basename(file)} needs {version}, which {library} does not have"
        elif undefined and not traced.absent:
            cause = f"none of its libraries has the symbol {undefined[0]}"
        else:
            return None
        return self._finding(plugin, f"NCCL's network plugin {plugin} does not load: {cause}.", fix)

    def _wrong_interface(self, plugin: str) -> Finding | None:
        accepted = {int(number) for number in _INTERFACE.findall(self._constants)}
        offered = {int(found[1]) for name in exported_names(plugin) if (found := _INTERFACE.fullmatch(name))}
        if not accepted or accepted & offered:
            return None
        has = f"the interface {_versions(offered)}" if offered else "no plugin interface at all"
        is_newer = bool(offered) and min(offered) > max(accepted)
        return self._finding(
            plugin,
            f"NCCL's network plugin {plugin} has {has}, and {self._nccl} accepts only {_versions(accepted)}.",
            Fix.say(f"use {'an older' if is_newer else 'a newer'} plugin, one that was released for {self._nccl}"),
        )

    def _is_from_environment(self, path: str | None) -> bool:
        return bool(path and self._facts.inventory.own_prefix_with(path))

    def _displaced_libfabric(self, plugin: str, traced: Trace) -> Finding | None:
        libfabric = traced.loaded.get(_LIBFABRIC)
        if not self._is_from_environment(libfabric) or self._is_from_environment(plugin):
            return None
        return self._finding(
            plugin,
            f"NCCL's network plugin {plugin} would get the environment's {libfabric}, and not the site's libfabric, "
            "which has the provider for this network and its GPU support.",
            self._use_sites_libfabric(plugin),
        )

    def _displaced_by_mpi4py(self, plugin: str, traced: Trace) -> Finding | None:
        mpi = self._facts.linking and self._facts.linking.mpi
        libfabric = mpi.loaded.get(_LIBFABRIC) if mpi else None
        if _LIBFABRIC not in traced.loaded or self._is_from_environment(plugin):
            return None
        if not self._is_from_environment(libfabric):
            return None
        return self._finding(
            plugin,
            f"Importing mpi4py loads the environment's {libfabric}. In a job that does so, NCCL's network plugin then "
            f"gets that library in place of the site's {traced.loaded[_LIBFABRIC]}.",
            self._use_sites_libfabric(plugin),
            is_certain=False,
        )

    def _use_sites_libfabric(self, plugin: str) -> Fix:
        relock = Fix.say("lock the stack for the site's MPI, which leaves libfabric out: envkit lock --mpi site")
        # A shell has no run path into the environment, so it shows which libfabric the site intends.
        libfabric = self._trace([plugin], Path("/bin/sh")).loaded.get(_LIBFABRIC)
        if not libfabric or self._is_from_environment(libfabric):
            return Fix.say("load the site's libfabric module") + relock
        earlier = self._facts.variables.get("LD_PRELOAD")
        return relock.otherwise(Fix.export("LD_PRELOAD", f"{libfabric}:{earlier}" if earlier else libfabric))

    def _finding(self, plugin: str | None, problem: str, fix: Fix, *, is_certain: bool = True) -> Finding:
        fabric = self._facts.fabric
        severity: Severity = "warning"
        if self._network:
            result = f"With NCCL_NET={self._network}, NCCL would then refuse to start."
            severity = "error" if is_certain or not plugin else "warning"
        elif fabric and self._is_needed:
            result = f"NCCL would then use TCP between nodes, which is many times slower than {fabric.value}."
            severity = "error" if is_certain else "warning"
        else:
            result = "NCCL would go on without the plugin."
        subject = os.path.basename(plugin) if plugin else "plugin"
        message = f"{problem} {result}"
        return NCCL_PLUGIN_FAILED.finding(severity=severity, subject=subject, message=message, fix=fix, file=plugin)


def _versions(numbers: set[int]) -> str:
    return ", ".join(f"v{number}" for number in sorted(numbers))
