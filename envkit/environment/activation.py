"""Activating an environment.

One shell script activates a conda environment everywhere: in the checks and the probes, in `bin/activate.sh`, in job
scripts, in the images and in `envkit run`. It takes conda's own steps, in conda's order. The site's modules and
variables come before it, and also before the activation of a venv.
"""

import os
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from envkit import process
from envkit.environment.site_setup import setup_lines, site_modules
from envkit.environment.target import Target
from envkit.site_file import read_site

_TIMEOUT = 30
# The exit status with which the activation says that one of the site's modules did not load.
_MODULE_FAILED = 98
_MARK = "\0envkit-variables\0"
_PRINT_VARIABLES = "exec 2>/dev/null; printf '\\0envkit-variables\\0'; exec /usr/bin/env -0"
# A Python script that prints shell commands for the environment variables stored in a conda prefix. It reads those of
# packages first, and then those set with `conda env config vars`.
_STORED_VARIABLES_READER = """
import json, pathlib, shlex, sys
action, prefix, variables = sys.argv[1], pathlib.Path(sys.argv[2]), {}
for path in [*sorted(prefix.glob("etc/conda/env_vars.d/*")), *prefix.glob("conda-meta/state")]:
    try:
        stored = json.loads(path.read_bytes())
        variables.update(stored.get("env_vars", {}) if path.parent.name == "conda-meta" else stored)
    except (OSError, ValueError, TypeError, AttributeError) as error:
        sys.exit("cannot read the variables in %s: %s" % (path, error))
for name, value in variables.items():
    if value != "***unset***" and name.isidentifier():
        print(action, name + "=" + shlex.quote(str(value)) if action == "export" else name)
"""
_SCRIPT = """\
# Activates the environment as conda would, in bash or zsh. It needs no conda.
envkit_stored_variables() {{
    if [ -s "$CONDA_PREFIX/conda-meta/state" ] || [ -d "$CONDA_PREFIX/etc/conda/env_vars.d" ]; then
        envkit_commands=$({python} -I -S -c '{reader}' "$1" "$CONDA_PREFIX") && eval "$envkit_commands"
    fi
}}
envkit_deactivate() {{
    if [ -d "$CONDA_PREFIX/etc/conda/deactivate.d" ]; then
        for envkit_script in "$CONDA_PREFIX"/etc/conda/deactivate.d/*; do set -- "$envkit_script" "$@"; done
        for envkit_script in "$@"; do
            # shellcheck source=/dev/null
            case $envkit_script in *.sh) . "$envkit_script" ;; esac
        done
    fi
    envkit_stored_variables unset
}}
if [ -n "$CONDA_PREFIX" ] && [ "$CONDA_PREFIX" != {prefix} ]; then envkit_deactivate; fi
export CONDA_PREFIX={prefix}
export PATH="$CONDA_PREFIX/bin:$PATH"
envkit_stored_variables export{on_failure}
if [ -d "$CONDA_PREFIX/etc/conda/activate.d" ]; then
    for envkit_script in "$CONDA_PREFIX"/etc/conda/activate.d/*; do
        # shellcheck source=/dev/null
        case $envkit_script in *.sh) . "$envkit_script" ;; esac
    done
fi
unset -f envkit_stored_variables envkit_deactivate
unset envkit_script envkit_commands
"""
_WITH_SHELL_OPTIONS_OFF = """\
# Packages' scripts are not written for set -e or set -u.
envkit_options=$-
set +eu
{script}case $envkit_options in *e*) set -e ;; esac
case $envkit_options in *u*) set -u ;; esac
unset envkit_options
"""


@dataclass(frozen=True, kw_only=True)
class Activation:
    variables: dict[str, str]
    # Why activation failed, or None. After a failure, `variables` lacks whatever the activation scripts would have set.
    failure: str | None = None
    # It was a module of the site's that failed, and not a script of the environment's.
    module_failed: bool = False


def activate(target: Target) -> Activation:
    """Return this shell's variables, with the target activated on top of them unless it is active already."""
    if target.active or not (script := _whole_script(target)):
        return Activation(variables=_without_scripts(target))
    outcome = process.run(_in_bash(script, _PRINT_VARIABLES), timeout=_TIMEOUT)
    output, found, listing = outcome.output.partition(_MARK)
    if not found or not outcome.ok:
        module_failed = outcome.status == _MODULE_FAILED
        said = process.last_lines(output, 100)[:2] if module_failed else process.last_lines(output, 2)
        failure = " ".join(said if module_failed else (f"it {outcome.ending}.", *said))
        return Activation(variables=_without_scripts(target), failure=failure, module_failed=module_failed)
    pairs = (entry.partition("=") for entry in listing.split("\0") if entry)
    return Activation(variables={name: value for name, _, value in pairs})


def activated_command(target: Target, command: list[str]) -> tuple[list[str], dict[str, str]]:
    """Return a command line that activates the target and then becomes `command`, and the variables for it."""
    if target.active or not (script := _whole_script(target, module_status=2)):
        return command, _without_scripts(target)
    return [*_in_bash(script, 'exec -- "$@"'), *command], dict(os.environ)


def standalone_script(prefix: Path, *, careful: bool = True) -> str:
    """Return the script for a user's shell. With `careful`, it also works under set -e and set -u."""
    script = _script(prefix, python="python3", on_failure="")
    return _WITH_SHELL_OPTIONS_OFF.format(script=script) if careful else script


def _script(prefix: Path, *, python: str, on_failure: str) -> str:
    return _SCRIPT.format(
        prefix=shlex.quote(str(prefix)),
        python=shlex.quote(python),
        reader=_STORED_VARIABLES_READER,
        on_failure=on_failure,
    )


def _whole_script(target: Target, module_status: int = _MODULE_FAILED) -> str:
    """Return the site's setup and the target's activation. The result is empty if neither needs a shell."""
    site = read_site()
    lines = setup_lines(site, site_modules(site, target), on_failure=f"exit {module_status}")
    if target.is_conda:
        # envkit's own Python reads the stored variables, because the target's may be broken.
        lines.append(_script(target.prefix, python=sys.executable, on_failure=" || exit 2"))
    elif lines:
        prefix = shlex.quote(str(target.prefix))
        lines.append(f'export PATH={prefix}/bin:"$PATH"')
        if target.is_venv:
            lines += [f"export VIRTUAL_ENV={prefix}", "unset PYTHONHOME"]
    return "".join(f"{line}\n" for line in lines)


def _in_bash(script: str, afterwards: str) -> list[str]:
    # Run the packages' activation scripts in a shell function, so that they cannot see or change the arguments, input
    # or output of the command that runs after them.
    text = f"envkit_activate() {{\n{script}}}\nenvkit_activate </dev/null >&2\n{afterwards}"
    return [shutil.which("bash") or "/bin/bash", "--norc", "-c", text, "envkit"]


def _without_scripts(target: Target) -> dict[str, str]:
    """Return the variables of an activation that runs no script. For a venv, that is the whole activation."""
    variables = dict(os.environ)
    if target.active:
        return variables
    variables["PATH"] = os.pathsep.join([str(target.prefix / "bin"), *os.get_exec_path()])
    if target.is_conda:
        variables["CONDA_PREFIX"] = str(target.prefix)
    elif target.is_venv:
        variables["VIRTUAL_ENV"] = str(target.prefix)
        variables.pop("PYTHONHOME", None)
    return variables
