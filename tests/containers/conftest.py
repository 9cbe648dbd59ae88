"""Both real recipes, on a base image made from this machine's Debian mirror. Needs root."""

import os
import platform
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from tests.support import ROOT, succeed

STACK = os.environ.get("ENVKIT_TEST_STACK", "cpu")
CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"
USER = "nobody"
# The Debian release of the recipes' default base.
RELEASE = "trixie"
BASE = f"localhost/base:{RELEASE}"


def attempt(*command, cwd=None):
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=5400
    )
    return done.returncode, done.stdout


class Workshop:
    """A copy of the checkout, an image store and a home, all in one folder that an ordinary user can read."""

    def __init__(self, folder, apptainer):
        self.folder, self.context, self.home = folder, folder / "context", folder / "home"
        self.store = ["--root", folder / "store", "--runroot", folder / "run"]
        shutil.copytree(ROOT, self.context, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.sif"))
        shutil.copy(ROOT / ".dockerignore", self.context)
        self.home.mkdir()
        shutil.chown(self.home, USER)
        self.path = f"{apptainer}/bin:/usr/sbin:/usr/bin:/bin"

    def make_base(self):
        sources = next(iter(Path("/etc/apt/sources.list.d").glob("debian.sources")), Path("/etc/apt/sources.list"))
        tar = self.folder / "base.tar"
        own_release = platform.freedesktop_os_release()["VERSION_CODENAME"]
        forget_host = "--customize-hook='rm $1/etc/resolv.conf $1/etc/hostname'"
        bootstrap = f"mmdebstrap --variant=minbase --include=ca-certificates {forget_host} {RELEASE} {tar} -"
        succeed("sh", "-c", f"sed s/{own_release}/{RELEASE}/g {sources} | {bootstrap}")
        succeed("podman", *self.store, "import", tar, BASE)
        succeed(
            "podman", *self.store, "save", "--format", "docker-archive", "-o", self.folder / "base.docker.tar", BASE
        )
        (self.folder / "base.docker.tar").chmod(0o644)

    def build_docker(self, stack, tag, *options):
        """Through the Makefile's target, with buildah in Docker's place."""
        # With layers, buildah would hold five copies of a CUDA stack at once.
        arguments = [
            f"--layers={not stack.startswith('cuda')}",
            "--pull-never",
            "--isolation=chroot",
            "-v",
            f"{CERTIFICATES}:{CERTIFICATES}:ro",
        ]
        arguments += ["--build-arg", f"PIP_CERT={CERTIFICATES}", "--build-arg", f"BASE_IMAGE={BASE}", "-t", tag]
        docker = " ".join(map(str, ["env", f"TMPDIR={self.folder}", "buildah", *self.store]))
        settings = [f"STACK={stack}", f"DOCKER={docker}", f"BUILD_ARGS={' '.join([*arguments, *options])}"]
        return attempt("make", "docker-image", *settings, cwd=self.context)

    def in_docker(self, tag, *command, options=()):
        """As an id with no account, on a read-only root, with no writable folder but the image's own volume."""
        limits = ["--ulimit", "nofile=1024:1024", "--ulimit", "nproc=4096:4096", "--shm-size=1g"]
        strict = ["--user", "4242:4242", "--passwd=false", "--read-only", "--read-only-tmpfs=false", "--network=host"]
        return attempt(
            "podman", *self.store, "--runtime=runc", "run", "--rm", *limits, *strict, *options, tag, *command
        )

    def as_user(self, *command, env=()):
        variables = [f"PATH={self.path}", f"HOME={self.home}", f"APPTAINER_TMPDIR={self.home}", *env]
        return attempt("runuser", "-u", USER, "--", "env", "-i", *variables, *command, cwd=self.context)

    def build_apptainer(self, stack, image):
        arguments = ["BOOTSTRAP=docker-archive", f"BASE_IMAGE={self.folder}/base.docker.tar"]
        arguments += [f"STACK={stack}"] * (stack != "cuda12")
        options = ["--mksquashfs-args", "-comp lz4", "--bind", f"{CERTIFICATES}:{CERTIFICATES}:ro"]
        options += [word for argument in arguments for word in ("--build-arg", argument)]
        command = ["apptainer", "build", *options, image, "apptainer/envkit.def"]
        return self.as_user(*command, env=[f"APPTAINERENV_PIP_CERT={CERTIFICATES}"])

    def in_apptainer(self, image, *command, verb="exec", env=()):
        return self.as_user("apptainer", verb, "--home", self.home, image, *command, env=env)


@pytest.fixture(scope="session")
def workshop(make_conda_env):
    assert os.geteuid() == 0, "the container tests need root, to make the base image"
    folder = Path(tempfile.mkdtemp(prefix="envkit-images-"))
    folder.chmod(0o755)
    try:
        shop = Workshop(folder, make_conda_env(folder / "apptainer", "apptainer 1.4.*"))
        shop.make_base()
        yield shop
    finally:
        attempt("umount", folder / "store/overlay")
        shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="session")
def docker_image(workshop):
    started = time.monotonic()
    status, output = workshop.build_docker(STACK, "localhost/stack")
    assert status == 0, output[-6000:]
    size = succeed("podman", *workshop.store, "image", "inspect", "--format", "{{.Size}}", "localhost/stack")
    print(f"Docker, {STACK}: {time.monotonic() - started:.0f} s, {int(size) / 1e9:.1f} GB")
    return "localhost/stack"


@pytest.fixture(scope="session")
def apptainer_image(workshop):
    """The image, unpacked once: an ordinary user here may not mount it."""
    started, image = time.monotonic(), workshop.home / "envkit.sif"
    status, output = workshop.build_apptainer(STACK, image)
    assert status == 0, output[-6000:]
    print(f"Apptainer, {STACK}: {time.monotonic() - started:.0f} s, {image.stat().st_size / 1e9:.1f} GB")
    status, output = workshop.as_user("apptainer", "build", "--sandbox", workshop.home / "unpacked", image)
    assert status == 0, output[-3000:]
    return workshop.home / "unpacked"
