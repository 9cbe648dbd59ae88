"""Names the cause of a failed import, and the package or file that is at fault."""

import os
import re
import signal
from dataclasses import dataclass, replace

from envkit.checks.fixes import Fixes
from envkit.checks.imports.editables import EDITABLE_OUTDATED
from envkit.checks.imports.shadowing import IMPORT_SHADOWED
from envkit.environment.model import Package
from envkit.logs.explaining import check_of, known_cause
from envkit.packages.names import pypi_name
from envkit.packages.removed_modules import ONLY_IN_PYTHON_2, REMOVED_FROM_PYTHON, requirement_for
from envkit.rules import Fix, Rule
from envkit.rules.shared import (
    API_VERSION_MISMATCH,
    EXTENSION_TORCH_MISMATCH,
    IMPORT_FAILED,
    MODULE_NOT_FOUND,
    PYTHON_BROKEN,
)
from envkit.smoke.modules.attempts import Attempt, Frame, Raised
from envkit.smoke.modules.installed import Installed
from envkit.wording import first_few

_RECENT_FILES = 3
_SIGNALS_OF_BAD_CODE = (signal.SIGSEGV, signal.SIGILL, signal.SIGBUS)
# A path in a message, such as that of a library that the dynamic loader refused.
_PATH = re.compile(r"/[^\s:'\"(),]+")
# Packages with these names exist, but in a message these are nearly always plain words.
_PLAIN_WORDS = frozenset("pip build wheel packaging future six regex distro click rich evaluate decorator".split())


@dataclass(frozen=True, kw_only=True)
class Blame:
    rule: Rule
    # Full sentences about the cause or, if it is unknown, about the packages involved. It may be empty.
    explanation: str
    fix: Fix
    # The packages involved, and the names of other things involved, such as a missing module or a stray file.
    packages: tuple[Package, ...] = ()
    names: tuple[str, ...] = ()
    # The failure cannot be normal for the module: it shows that the environment is at fault.
    is_proof: bool = False

    @property
    def file(self) -> str | None:
        """The one file or folder that is at fault, if there is one."""
        return next((name for name in self.names if name.startswith("/")), None)


class Blamer:
    def __init__(self, installed: Installed, fixes: Fixes) -> None:
        self._installed, self._fixes = installed, fixes

    def blame(self, attempt: Attempt) -> Blame:
        """Return the most specific cause that the failure shows."""
        return (
            self._shadowing_script(attempt)
            or self._shadowing_folder(attempt)
            or self._damaged_file(attempt)
            or self._stray_file(attempt)
            or self._stray_data_file(attempt)
            or self._outdated_python(attempt)
            or self._known_cause(attempt)
            or self._unset_variable(attempt)
            or self._missing_module(attempt)
            or self._stale_extension(attempt)
            or self._missing_name(attempt)
            or self._loaded_shadow(attempt)
            or self._unexplained(attempt)
        )

    def _shadowing_script(self, attempt: Attempt) -> Blame | None:
        script = next((error for error in attempt.errors if error.is_a("Refused") and error.path), None)
        if not script:
            return None
        return Blame(
            rule=IMPORT_SHADOWED,
            explanation=f"Python finds that file in the working folder before the real {script.module}.",
            fix=Fix.say(f"rename {script.path}, or start the job from another folder"),
            names=(script.path,),
            is_proof=True,
        )

    def _shadowing_folder(self, attempt: Attempt) -> Blame | None:
        folder = next((error.path for error in attempt.errors if error.is_a("EmptyNamespace")), None)
        if not folder:
            return None
        return Blame(
            rule=IMPORT_SHADOWED,
            explanation=f"Python takes the plain folder {folder} for the package, and finds nothing in it.",
            fix=Fix.say(f"rename {folder}, or start the job from another folder if it is in the working folder"),
            names=(folder,),
            is_proof=True,
        )

    def _damaged_file(self, attempt: Attempt) -> Blame | None:
        root = attempt.root
        if root and root.path.endswith(".pyc") and "/__pycache__/" in root.path:
            return self._damaged_bytecode(root)
        for path in self._files_involved(attempt):
            if self._installed.is_altered(path) and (owner := self._installed.owner_of(path)):
                state = "has been changed" if os.access(path, os.R_OK) else "is missing or unreadable"
                return Blame(
                    rule=IMPORT_FAILED,
                    explanation=f"{path}, which {owner.label} installed, {state}.",
                    fix=self._reinstall(owner),
                    packages=(owner,),
                    names=(path,),
                    is_proof=True,
                )
        return None

    def _damaged_bytecode(self, root: Raised) -> Blame:
        owner = self._installed.owner_of(root.path) or self._installed.provider_of(root.module)
        return Blame(
            rule=IMPORT_FAILED,
            explanation=f"The bytecode in {root.path} is damaged, and Python does not write it again by itself.",
            fix=Fix.run("rm", root.path),
            packages=(owner,) if owner else (),
            names=(root.path,),
            is_proof=True,
        )

    def _stray_file(self, attempt: Attempt) -> Blame | None:
        if attempt.root and attempt.root.is_a("PackageNotFoundError"):
            return None
        sources = (path for path in self._files_involved(attempt) if path.endswith((".py", ".pyc", ".so")))
        stray = next(filter(self._installed.is_stray, sources), None)
        if not stray:
            return None
        top = _top_level_of(stray)
        if os.path.isfile(f"{os.path.dirname(top.removesuffix('/__init__.py'))}/os.py"):
            return None  # It is a part of another Python's standard library, which nobody should rename.
        module = os.path.basename(top.removesuffix("/__init__.py")).partition(".")[0]
        # A module with no package is always such a file, so for it this shows nothing.
        is_proof = bool(attempt.module.package or attempt.module.is_main)
        if shadow := self._shadow(attempt, module, top):
            return replace(shadow, is_proof=is_proof)
        return Blame(
            rule=IMPORT_FAILED,
            explanation=f"The import uses {stray}, which no installed package lists.",
            fix=Fix.say(f"reinstall the package that {stray} came from, or move it off the import path"),
            packages=self._packages_involved(attempt),
            names=(stray,),
            is_proof=is_proof,
        )

    def _loaded_shadow(self, attempt: Attempt) -> Blame | None:
        """Blame a module that took another's place, although the error does not lead to it. Cython's errors do not."""
        shadows = (self._shadow(attempt, module, path) for module, path in reversed([*attempt.outside_modules.items()]))
        return next(filter(None, shadows), None)

    def _shadow(self, attempt: Attempt, module: str, path: str) -> Blame | None:
        is_known_name = self._installed.is_standard(module) or self._installed.provider_of(module)
        if not is_known_name or not self._installed.is_stray(path):
            return None
        return Blame(
            rule=IMPORT_SHADOWED,
            explanation=f"Python finds {path} before the real {module}.",
            fix=Fix.say(f"rename {path.removesuffix('/__init__.py')}, or take its folder off the import path"),
            packages=self._packages_involved(attempt),
            names=(path,),
        )

    def _stray_data_file(self, attempt: Attempt) -> Blame | None:
        """Blame a file that a package found by listing its own folders, and that it did not install."""
        named = [attempt.root.path, *_paths_in(attempt.root.message)] if attempt.root else []
        for path in (*named, *attempt.files_read[-1:]):
            if (host := self._installed.package_around(path)) and self._installed.is_stray(path):
                explanation = f"It read {path}, which {host.label} did not install."
                fix = Fix.say(f"move {path} out of the environment")
                if os.path.basename(path).startswith("._"):
                    explanation += " macOS adds such a file beside each one that it copies or archives."
                    fix = Fix.run("find", os.path.dirname(host.record), "-name", "._*", "-delete")
                return Blame(rule=IMPORT_FAILED, explanation=explanation, fix=fix, packages=(host,), names=(path,))
        return None

    def _outdated_python(self, attempt: Attempt) -> Blame | None:
        files = [attempt.root.path] if attempt.root else self._files_involved(attempt)[:1]
        is_in_python = attempt.module.is_standard or any(map(self._installed.is_in_standard_library, files))
        if not is_in_python or not (copy := self._installed.outdated_python_copy):
            return None
        return Blame(
            rule=PYTHON_BROKEN,
            explanation=f"{copy.path} is a copy that venv made of {copy.original}. The original has changed since, "
            "and the old copy runs with the new standard library.",
            fix=Fix.run(
                copy.original, "-m", "venv", "--upgrade", "--copies", os.path.dirname(os.path.dirname(copy.path))
            ),
            names=(copy.path,),
            is_proof=True,
        )

    def _known_cause(self, attempt: Attempt) -> Blame | None:
        cause = known_cause(attempt.text)
        if not cause:
            return None
        packages = self._packages_involved(attempt)
        return Blame(
            rule=cause.rule,
            explanation=" ".join(filter(None, [cause.message, self._name_others(attempt, packages)])),
            fix=self._with_own_pip(cause.fix),
            packages=packages,
            # A healthy package can have a plugin for a library, a device or a service that is not there.
            is_proof=check_of(cause.rule.id) == "packages" or cause.rule is EXTENSION_TORCH_MISMATCH,
        )

    def _unset_variable(self, attempt: Attempt) -> Blame | None:
        lookup = next(filter(_is_lookup_in_environ, attempt.errors), None)
        if not lookup:
            return None
        name = lookup.message.strip("'")
        return Blame(
            rule=IMPORT_FAILED,
            explanation=f"It reads the variable {name}, which is not set in this shell.",
            fix=Fix.say(f"export {name} before Python starts, or load the module or activation script that sets it"),
            packages=self._packages_involved(attempt),
            names=(name,),
        )

    def _missing_module(self, attempt: Attempt) -> Blame | None:
        root = attempt.root
        if not root or not root.is_a("ModuleNotFoundError") or not root.module:
            return None
        if root.is_a("PackageNotFoundError"):
            explanation = f"It asks for the metadata of {root.module}, and no such dist-info is installed."
            fix = self._fixes.pip("install", "--force-reinstall", "--no-deps", root.module)
            return Blame(rule=MODULE_NOT_FOUND, explanation=explanation, fix=fix, names=(pypi_name(root.module),))
        # A package that misses one module often tries a substitute, and the error then names only that one.
        tried = [error.module for error in reversed(attempt.errors) if error.is_a("ModuleNotFoundError")]
        name = next((name for name in tried if name.partition(".")[0] in REMOVED_FROM_PYTHON), root.module)
        top, user = name.partition(".")[0], self._raiser(attempt)
        if self._installed.provider_of(name):
            return None
        users = (user,) if user else ()
        if self._installed.is_standard(name) and top not in REMOVED_FROM_PYTHON:
            if user and name != top:
                return None
            explanation = f"{name} is missing from this {self._installed.python}: it was deleted, or was never built."
            fix = Fix.say("reinstall that Python, or use one from conda or uv")
            return Blame(rule=MODULE_NOT_FOUND, explanation=explanation, fix=fix, names=("python",))
        who = user.label if user else "It"
        if top in REMOVED_FROM_PYTHON:
            explanation = f"{who} imports {name}, which {self._installed.python} no longer has."
            fix = self._upgrade(*users).otherwise(Fix.say("use an older Python"))
        elif top in ONLY_IN_PYTHON_2:
            explanation = f"{who} imports {name}, which only Python 2 has."
            fix = Fix.say("uninstall it, and install its successor for Python 3, which may have another name")
        else:
            explanation = f"{who} imports {name}, which no installed package provides."
            if others := [other for other in dict.fromkeys(tried) if other and other != name]:
                explanation += f" It also tried {', '.join(others)}."
            fix = Fix.say(f"install the package that provides {name}")
            if user and user.editable:
                fix = (
                    Fix.say("if that module is new in the project, install it again") + self._reinstall(user)
                ).otherwise(fix)
        line = attempt.frames[-1].source if attempt.frames else ""
        if (requirement := requirement_for(top, line)) and not (user and user.key.name == "setuptools"):
            explanation += f" It comes with {requirement}."
            fix = self._fixes.pip("install", requirement)
        names = (pypi_name(top),)
        return Blame(rule=MODULE_NOT_FOUND, explanation=explanation, fix=fix, packages=users, names=names)

    def _stale_extension(self, attempt: Attempt) -> Blame | None:
        """Blame an editable install whose source uses a name that its own compiled module does not have."""
        root, package = attempt.root, attempt.module.package
        if not root or not package or not package.editable or self._installed.provider_of(root.module) != package:
            return None
        if not root.module_file.endswith(".so") or not root.is_a("ImportError", "AttributeError"):
            return None
        return Blame(
            rule=EDITABLE_OUTDATED,
            explanation=f"{root.module_file} was compiled from other source than the editable install now has.",
            fix=self._reinstall(package),
            packages=(package,),
            is_proof=True,
        )

    def _missing_name(self, attempt: Attempt) -> Blame | None:
        """Blame a package that uses a module, a name or an argument that another package does not have."""
        root = attempt.root
        if not root or not root.is_a("ImportError", "AttributeError", "TypeError"):
            return None
        if ".so" in root.message and not root.message.startswith("cannot import name"):
            return None
        if root.is_a("TypeError"):
            modules = root.modules_used if "argument" in root.message else ()
        else:
            modules = (root.module,)
        raiser = self._raiser(attempt)
        for module in filter(None, modules):
            provider = self._installed.provider_of(module)
            # A module's __getattr__ raises the error for its caller, as numpy's does for names that it has removed.
            frames = [frame for frame in attempt.frames if frame.function != "__getattr__"]
            user = self._owner_of_frame(frames[-1]) if frames and raiser == provider else raiser
            if not user or user == provider:
                continue
            if provider:
                return self._version_mismatch(user, provider)
            if self._installed.is_standard(module) and module != "builtins":
                return Blame(
                    rule=API_VERSION_MISMATCH,
                    explanation=f"{user.label} uses a part of {module} that {self._installed.python} does not have.",
                    fix=self._upgrade(user).otherwise(Fix.say(f"use the Python that {user.label} was written for")),
                    packages=(user,),
                )
        return None

    def _version_mismatch(self, user: Package, provider: Package) -> Blame:
        older = Fix.say(f"install the release of {provider.name} that {user.label} was written for")
        return Blame(
            rule=API_VERSION_MISMATCH,
            explanation=f"{user.label} uses a part of {provider.name} that {provider.label} does not have.",
            fix=self._upgrade(user, provider).otherwise(older),
            packages=(user, provider),
            is_proof=provider.key.name in self._installed.needs(user).required,
        )

    def _unexplained(self, attempt: Attempt) -> Blame:
        packages = self._packages_involved(attempt)
        raiser = self._raiser(attempt) or attempt.module.package
        explanation = self._name_others(attempt, packages)
        is_about_a_name = bool(attempt.root and attempt.root.is_a("AttributeError", "TypeError"))
        required = sorted(self._installed.needs(raiser).required) if raiser else []
        if is_about_a_name and (labels := [found.label for found in map(self._installed.named, required) if found]):
            explanation += f" It may have been written for other releases of what it requires: {first_few(labels, 5)}."
        if attempt.death and attempt.death.hung:
            fix = Fix.say("see what that line waits for; on a slow file system, allow more time with --timeout")
        elif attempt.death and attempt.death.status == -signal.SIGILL:
            explanation += " It was compiled for a CPU with instructions that this one lacks."
            fix = Fix.say("build it again on the oldest kind of node, with pip's --no-cache-dir and no -march=native")
        elif raiser and raiser.editable:
            fix = Fix.say(f"correct the source of {raiser.name}, which is an editable install")
            fix = fix.otherwise(Fix.say("if its build is out of date, install it again") + self._reinstall(raiser))
        elif raiser:
            fix = self._reinstall(raiser)
            if len(packages) > 1 or is_about_a_name:
                fix = self._upgrade(*packages[:2] or (raiser,)).otherwise(fix)
        elif libraries := [package for package in packages if package.name != "python"]:
            fix = self._reinstall(libraries[0])
        elif attempt.root and attempt.root.path.endswith(".so"):
            fix = Fix.run("ldd", "-r", attempt.root.path, intro="see which of its libraries is missing or wrong")
            fix = fix.otherwise(Fix.say("reinstall this Python"))
        else:
            fix = Fix.say("reinstall this Python")
        return Blame(
            rule=IMPORT_FAILED,
            explanation=explanation.strip(),
            fix=fix,
            packages=packages,
            # With no better clue, a fault that a static check found in one of its requirements is the likely cause.
            names=tuple(required if len(packages) < 2 else ()) if raiser else ("python",),
            is_proof=self._is_crash_of_bad_code(attempt),
        )

    def _is_crash_of_bad_code(self, attempt: Attempt) -> bool:
        """Tell whether Python crashed, or a compiled module ended the process while it was being loaded."""
        if not (death := attempt.death) or death.hung:
            return False
        was_loading_extension = (self._installed.path_of(death.newest_module) or "").endswith(".so")
        return -death.status in _SIGNALS_OF_BAD_CODE or (death.status > 0 and was_loading_extension)

    def _files_involved(self, attempt: Attempt) -> list[str]:
        """Return the files that the failure names or passes through, the nearest to the error first."""
        named: list[str | None] = []
        if attempt.death:
            named.append(self._installed.path_of(attempt.death.newest_module))
        if root := attempt.root:
            named += [root.path, root.module_file, self._installed.path_of(root.module), *_paths_in(root.message)]
        # A file that cannot be compiled or parsed leaves no frame, but it was the last to be read.
        paths = [*named, *(frame.file for frame in reversed(attempt.frames))]
        last_read = [path for path in reversed(attempt.files_read[-_RECENT_FILES:]) if self._installed.is_altered(path)]
        return [path for path in [*paths, *last_read] if path]

    def _owner_of_frame(self, frame: Frame) -> Package | None:
        # Cython's frames name a source file that is not installed, so they are known only by their module.
        return self._installed.owner_of(frame.file) or self._installed.provider_of(frame.module)

    def _raiser(self, attempt: Attempt) -> Package | None:
        """Return the distribution of the deepest frame that has one."""
        owners = (self._owner_of_frame(frame) for frame in reversed(attempt.frames))
        return next((owner for owner in owners if owner and owner.manager == "pip"), None)

    def _packages_involved(self, attempt: Attempt) -> tuple[Package, ...]:
        """Return the package that raised the error, its caller, and those that the message or the line names."""
        installed, root = self._installed, attempt.root
        callers = dict.fromkeys(filter(None, map(self._owner_of_frame, reversed(attempt.frames))))
        named = [installed.owner_of(path) for path in self._files_involved(attempt)[:1]]
        if root:
            words = re.findall(r"[A-Za-z][\w-]+", _PATH.sub("", root.message))
            named += [installed.owner_of(path) for path in _paths_in(root.message)]
            named += [installed.named(word) for word in dict.fromkeys(words) if word.lower() not in _PLAIN_WORDS]
            named += map(installed.provider_of, root.modules_used)
        return tuple(dict.fromkeys(filter(None, [*list(callers)[:2], attempt.module.package, *named])))

    def _name_others(self, attempt: Attempt, packages: tuple[Package, ...]) -> str:
        raiser, own = self._raiser(attempt), attempt.module.package
        sentences = [f"The line that fails is in {raiser.label}."] if raiser and raiser != own else []
        if others := [package.label for package in packages if package not in (raiser, own)]:
            sentences.append(f"The failure also involves {', '.join(others[:4])}.")
        return " ".join(sentences)

    def _with_own_pip(self, fix: Fix) -> Fix:
        """Return the fix with the environment's pip, as the first one on PATH may belong to another Python."""
        steps = (
            replace(step, command=self._fixes.pip(*step.command[1:]).steps[0].command)
            if step.command[:1] == ("pip",)
            else step
            for step in fix.steps
        )
        return Fix(tuple(steps))

    def _reinstall(self, package: Package) -> Fix:
        return self._fixes.reinstall(self._installed.installer_of(package), "--deep")

    def _upgrade(self, *packages: Package) -> Fix:
        """Return the commands that install the newest releases, each with the tool that installed the package."""
        installers = [self._installed.installer_of(package) for package in packages]
        from_conda = [package.name for package in installers if package.manager == "conda" and not package.inherited]
        from_pip = [
            package.name for package in packages if self._installed.installer_of(package).name not in from_conda
        ]
        fix = self._fixes.conda("update", *from_conda) if from_conda else Fix()
        return fix + self._fixes.pip("install", "--upgrade", *from_pip) if from_pip else fix


def _paths_in(message: str) -> list[str]:
    """Return the paths as their packages record them. The dynamic loader writes them as it has found them."""
    return [os.path.normpath(path) for path in _PATH.findall(message)]


def _is_lookup_in_environ(error: Raised) -> bool:
    """Tell whether os.environ[NAME] raised the error."""
    return error.is_a("KeyError") and any(
        (frame.module, frame.function) == ("os", "__getitem__") for frame in error.frames[-1:]
    )


def _top_level_of(path: str) -> str:
    """Return the __init__.py of the outermost package around a file, or the file itself if it is in no package."""
    folder = os.path.dirname(path)
    while folder != "/" and os.path.isfile(f"{folder}/__init__.py"):
        path, folder = f"{folder}/__init__.py", os.path.dirname(folder)
    return path
