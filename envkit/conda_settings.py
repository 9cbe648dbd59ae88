"""The site's conda configuration, read without conda."""

import os
from pathlib import Path
from typing import Any

from envkit.files import list_folder, read_text
from envkit.yamlfile import load_yaml


def conda_roots() -> list[Path]:
    """The conda and mamba installations that this shell knows of."""
    roots = [Path(root) for name in ("CONDA_ROOT", "MAMBA_ROOT_PREFIX") if (root := os.environ.get(name))]
    if executable := os.environ.get("CONDA_EXE"):
        roots.insert(0, Path(executable).parent.parent)
    usual = (os.path.expanduser(folder) for folder in ("~/micromamba", "~/.local/share/mamba"))
    return roots + [Path(folder) for folder in usual if os.path.isdir(f"{folder}/envs")]


def conda_setting(key: str) -> Any:
    """The value in the strongest configuration file that sets it, in conda's order of search."""
    home = os.path.expanduser("~")
    folders = [
        "/etc/conda",
        "/var/lib/conda",
        *map(str, conda_roots()),
        os.path.join(os.environ.get("XDG_CONFIG_HOME", f"{home}/.config"), "conda"),
        f"{home}/.conda",
    ]
    paths = []
    for folder in folders:
        drop_ins = [name for name in list_folder(f"{folder}/condarc.d") if name.endswith((".yml", ".yaml"))]
        paths += [f"{folder}/.condarc", f"{folder}/condarc", *(f"{folder}/condarc.d/{n}" for n in drop_ins)]
    paths += [
        f"{home}/.condarc",
        f"{home}/.mambarc",
        os.environ.get("CONDARC", ""),
        os.environ.get("MAMBARC", ""),
    ]
    for path in reversed(paths):
        if os.path.isfile(path) and os.access(path, os.R_OK):
            settings = load_yaml(read_text(Path(path)), path)
            if isinstance(settings, dict) and settings.get(key):
                return settings[key]
    return None


def default_alias() -> str:
    from rattler import Channel

    return str(Channel("conda-forge").base_url).rstrip("/").removesuffix("/conda-forge")


def channel_alias() -> str:
    """The address that channel names are relative to: the site's mirror, or the client's default."""
    alias = os.environ.get("CONDA_CHANNEL_ALIAS") or conda_setting("channel_alias") or default_alias()
    return os.path.expandvars(str(alias)).rstrip("/")


def channel_url(channel: str) -> str:
    """Where this site gets a channel from."""
    if "://" in channel:
        return channel.rstrip("/")
    if not os.environ.get("CONDA_CHANNEL_ALIAS"):
        custom, mirrored = conda_setting("custom_channels"), conda_setting("mirrored_channels")
        if isinstance(custom, dict) and channel in custom:
            return f"{os.path.expandvars(custom[channel]).rstrip('/')}/{channel}"
        if isinstance(mirrored, dict) and isinstance(mirrored.get(channel), list) and mirrored[channel]:
            return os.path.expandvars(str(mirrored[channel][0])).rstrip("/")
    return f"{channel_alias()}/{channel}"
