"""The guest's kernel and initramfs, built once and cached."""

import fcntl
import hashlib
import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

from ._host import LabError, call, missing, search_path

_INIT = Path(__file__).with_name("init.sh")
_MODULES = (
    *("virtio_pci", "9pnet_virtio", "9p", "overlay"),  # the root file system
    *("veth", "sch_netem", "sch_tbf"),  # the cables
    *("crc32_generic", "rdma_rxe", "rdma_ucm"),  # rxe asks for crc32 at run time, not as a symbol
)


class Image(NamedTuple):
    kernel: Path
    initramfs: Path


def cache_folder() -> Path:
    """For what is built once on the host. The guest sees it at the same path."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "meshrdma-lab"
    cache.mkdir(parents=True, exist_ok=True)
    return cache


def prepare() -> Image:
    """Return the cached image, building it if need be. Only building needs the network."""
    if lacking := missing():
        raise LabError(f"the lab cannot run; first do: apt-get install {' '.join(lacking)}")
    cache = cache_folder()
    recipe = _INIT.read_bytes() + " ".join(_MODULES).encode()
    folder = cache / hashlib.sha256(recipe).hexdigest()[:16]
    if not folder.exists():
        with (cache / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.exists():
                # One rename publishes it, so an interrupted build is never taken for an image.
                with tempfile.TemporaryDirectory(dir=cache, prefix="building-") as scratch:
                    _build(Path(scratch)).rename(folder)
    return Image(folder / "kernel", folder / "initramfs")


def _build(scratch: Path) -> Path:
    unpacked, image = scratch / "unpacked", scratch / "image"
    release = _fetch_kernel(scratch, unpacked)
    image.mkdir()
    shutil.copy(unpacked / "boot" / f"vmlinuz-{release}", image / "kernel")
    _pack_initramfs(scratch / "tree", _modules_in_load_order(unpacked, release), image)
    return image


def _fetch_kernel(scratch: Path, unpacked: Path) -> str:
    """Unpack Debian's current kernel without installing it, and return its release."""
    depends = call("apt-cache", "depends", "linux-image-amd64")
    found = re.search(r"Depends: linux-image-(\S+)", depends)
    if found is None:
        raise LabError("apt lists no kernel behind linux-image-amd64; run apt-get update on Debian")
    call("apt-get", "download", f"linux-image-{found[1]}", cwd=scratch)
    (archive,) = scratch.glob("*.deb")
    call("dpkg-deb", "--extract", archive, unpacked)
    if not (unpacked / "lib").exists():  # newer packages ship /usr/lib, where kmod does not look
        (unpacked / "lib").symlink_to("usr/lib")
    return found[1]


def _modules_in_load_order(unpacked: Path, release: str) -> list[Path]:
    call("depmod", "--basedir", unpacked, release)
    where = (f"--dirname={unpacked}", f"--set-version={release}")
    plan = call("modprobe", *where, "--show-depends", "--all", *_MODULES)
    return [Path(path) for path in dict.fromkeys(re.findall(r"^insmod (\S+)", plan, re.MULTILINE))]


def _pack_initramfs(tree: Path, modules: list[Path], image: Path) -> None:
    (tree / "modules").mkdir(parents=True)
    for position, module in enumerate(modules):  # numbered, so that a glob gives the load order
        shutil.copy(module, tree / "modules" / f"{position:03}-{module.name}")
    busybox = shutil.which("busybox", path=search_path())
    if busybox is None:
        raise LabError("busybox is not on PATH; reinstall busybox-static")
    shutil.copy(busybox, tree / "busybox")
    shutil.copy(_INIT, tree / "init")
    (tree / "init").chmod(0o755)
    names = "".join(f"{path.relative_to(tree)}\n" for path in sorted(tree.rglob("*")))
    call("cpio", "--create", "--format=newc", "-O", image / "initramfs", cwd=tree, stdin=names)
