"""Each bad pack is refused with its cause, before anything is installed or run."""

import hashlib
import random
from pathlib import Path

import msgspec
import pytest

from envkit.build.pack.index import Member, encode_index, members_of, read_index
from envkit.build.pack.unpacking import unpack
from envkit.errors import InputError
from envkit.locks.pack_file import Extent, ending, read_pack
from tests.support import envkit, succeed


def forge(path, *members, **changes):
    """Rewrite a pack with further members or another summary, and with hashes that fit."""
    pack = read_pack(path)
    frames, start = read_index(pack), pack.summary.index.offset
    frames[-1].members += members
    index = encode_index(frames)
    changes["index"] = Extent(start, len(index), hashlib.sha256(index).hexdigest())
    path.write_bytes(path.read_bytes()[:start] + index + ending(msgspec.structs.replace(pack.summary, **changes)))


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


BAD = {
    "truncated": (lambda path: path.write_bytes(path.read_bytes()[:-500]), "is cut short"),
    "altered": (lambda path: flip(path, 900), "has been altered"),
    "newer format": (lambda path: path.write_bytes(path.read_bytes().replace(b"pack 1", b"pack 7")), "version 7"),
    "architecture": (lambda path: forge(path, platform="linux-ppc64le"), "is for linux-ppc64le"),
    "glibc": (lambda path: forge(path, glibc="9.1"), "needs glibc 9.1"),
    "climbs": (lambda path: forge(path, Member("../escaped")), "leads out"),
    "climbs later": (lambda path: forge(path, Member("bin/../../escaped")), "leads out"),
    "absolute": (lambda path: forge(path, Member(f"{path.parent}/escaped")), "leads out"),
    "through a link": (
        lambda path: forge(path, Member("out", "link", link_target=str(path.parent)), Member("out/escaped")),
        "leads out",
    ),
    "a journal": (lambda path: forge(path, Member("etc/envkit/transaction", "folder")), "its own state"),
}


@pytest.mark.parametrize("kind", BAD)
def test_sync_and_run_refuse_it(pack, tmp_path, kind):
    spoil, cause = BAD[kind]
    spoil(pack)
    ran = envkit("run", "--pack", pack, "--", "touch", tmp_path / "ran", env={"ENVKIT_PACK_DIR": tmp_path / "disk"})
    for run in (envkit("sync", pack, "-p", tmp_path / "new"), ran):
        assert run.status == 2 and f"{pack}: " in run.err and cause in run.err
    assert not any((tmp_path / name).exists() for name in ("new", "ran", "escaped"))
    assert not list(filter(Path.is_dir, tmp_path.glob("disk/*/*")))


def test_no_changed_byte_goes_unnoticed(pack, tmp_path):
    size = pack.stat().st_size
    for number, position in enumerate([*range(0, 32, 3), *random.Random(1).sample(range(size), 40), size - 1]):
        flip(pack, position)
        (folder := tmp_path / str(number)).mkdir()
        with pytest.raises(InputError):
            opened = read_pack(pack)
            unpack(opened, read_index(opened), folder, folder)
        flip(pack, position)
    assert members_of(read_index(read_pack(pack)))


def test_the_glibc_is_the_newest_that_a_package_needs(records, tmp_path):
    records.conda("native", "1", depends=["__glibc >=2.17,<3.0.a0"])
    info = records.pip("wheel", "1")
    (info / "RECORD").write_text("")
    (info / "WHEEL").write_text("Tag: py3-none-manylinux_2_31_x86_64\nTag: py3-none-manylinux_2_24_x86_64\n")
    assert envkit("pack", "-p", records.prefix, "-o", tmp_path / "p").status == 0
    assert read_pack(tmp_path / "p").summary.glibc == "2.24"


def test_a_pack_of_version_1_still_installs(tmp_path):
    stored = Path(__file__).parents[2] / "compatibility/pack-1.tar.zst"
    assert envkit("sync", stored, "-p", tmp_path / "env").status == 0
    assert succeed(tmp_path / "env/bin/where") == f"{tmp_path}/env\n"
    assert envkit("diff", "--deep", "--only", "packages,files", "-p", tmp_path / "env").status == 0
