"""Sends op and kernel caches to a writable folder that no other image uses.

It runs as the stack's Python starts, because `docker exec` runs no entry point, and a fixed
variable can know neither the user nor what is writable.
"""

import os

_CACHES = {
    "TORCH_EXTENSIONS_DIR": "torch_extensions",
    "TRITON_CACHE_DIR": "triton",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "CUDA_CACHE_PATH": "cuda",
}


def _can_create(path):
    while not os.path.exists(path):
        path = os.path.dirname(path)
    return os.access(path, os.W_OK)


def _redirect():
    try:
        with open("/opt/envkit/image-id") as stream:
            image = "envkit-" + stream.read().strip()
    except OSError:
        return  # The image is still being built.
    user = str(os.getuid())
    # torch asks for the user's name, and an arbitrary user id has none.
    os.environ.setdefault("USER", user)
    home_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    for variable, name in _CACHES.items():
        chosen = os.environ.get(variable, "")
        if image in chosen:
            continue
        candidates = [os.path.join(os.path.abspath(chosen), image)] if chosen else []
        candidates.append(os.path.join(home_cache, image, name))
        candidates += [os.path.join(os.environ.get(key, "/tmp"), image + "-" + user, name) for key in ("TMPDIR", "")]
        usable = (path for path in candidates if os.path.isabs(path) and _can_create(path))
        os.environ[variable] = next(usable, candidates[-1])


_redirect()
