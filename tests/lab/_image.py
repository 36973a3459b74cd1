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
    *("rdma_rxe", "rdma_ucm"),
)
_CRC32 = "crc32_generic"  # Older kernels have it, and their rxe asks for it only at run time.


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
    suite = os.environ.get("MESHRDMA_LAB_KERNEL", "")
    recipe = _INIT.read_bytes() + " ".join([*_MODULES, suite]).encode()
    folder = cache / hashlib.sha256(recipe).hexdigest()[:16]
    if not folder.exists():
        with (cache / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.exists():
                # One rename publishes it, so an interrupted build is never taken for an image.
                with tempfile.TemporaryDirectory(dir=cache, prefix="building-") as scratch:
                    _build(Path(scratch), suite).rename(folder)
    return Image(folder / "kernel", folder / "initramfs")


def _build(scratch: Path, suite: str) -> Path:
    unpacked, image = scratch / "unpacked", scratch / "image"
    release = _fetch_kernel(scratch, unpacked, _apt_options(scratch, suite) if suite else [])
    image.mkdir()
    (kernel,) = unpacked.rglob("vmlinuz*")
    shutil.copy(kernel, image / "kernel")
    _pack_initramfs(scratch / "tree", _modules_in_load_order(unpacked, release), image)
    return image


def _apt_options(scratch: Path, suite: str) -> list[str]:
    """Point apt at another suite of the host's Debian mirror, and leave its own lists alone."""
    mirrors = call("apt-get", "indextargets", "--format=$(REPO_URI)", "Label: Debian").split()
    if not mirrors:
        raise LabError("apt lists no Debian mirror; run apt-get update on Debian")
    (scratch / "sources.list").write_text(f"deb {mirrors[0]} {suite} main\n")
    (scratch / "lists").mkdir()
    options = [
        f"-oDir::Etc::SourceList={scratch}/sources.list",
        "-oDir::Etc::SourceParts=-",
        f"-oDir::State::Lists={scratch}/lists",
        f"-oDir::Cache={scratch}",
    ]
    call("apt-get", *options, "update")
    return options


def _fetch_kernel(scratch: Path, unpacked: Path, apt_options: list[str]) -> str:
    """Unpack the suite's current kernel without installing it, and return its release."""
    depends = call("apt-cache", *apt_options, "depends", "linux-image-amd64")
    found = re.search(r"Depends: linux-image-(\S+)", depends)
    if found is None:
        raise LabError("apt lists no kernel behind linux-image-amd64; run apt-get update on Debian")
    package = f"linux-image-{found[1]}"
    depends = call("apt-cache", *apt_options, "depends", package)  # Newer ones come in parts.
    parts = re.findall(rf"Depends: (linux-\w+-{re.escape(found[1])})", depends)
    call("apt-get", *apt_options, "download", package, *parts, cwd=scratch)
    for archive in scratch.glob("*.deb"):
        call("dpkg-deb", "--extract", archive, unpacked)
    if not (unpacked / "lib").exists():  # newer packages ship /usr/lib, where kmod does not look
        (unpacked / "lib").symlink_to("usr/lib")
    return found[1]


def _modules_in_load_order(unpacked: Path, release: str) -> list[Path]:
    call("depmod", "--basedir", unpacked, release)
    where = (f"--dirname={unpacked}", f"--set-version={release}")
    crc32 = [_CRC32] if any(unpacked.rglob(f"{_CRC32}.ko*")) else []
    plan = call("modprobe", *where, "--show-depends", "--all", *crc32, *_MODULES)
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
