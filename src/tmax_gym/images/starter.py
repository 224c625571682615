"""The tmax-gym-starter image, put together from conda-forge so that it needs no image registry."""

import os
import platform
import shutil
from pathlib import Path

from tmax_gym.host import conda

_PACKAGES = (
    "bash=5.2",
    "coreutils=9",
    "diffutils=3",
    "findutils=4",
    "gawk=5",
    "git=2",
    "grep=3",
    "gzip=1",
    "procps-ng=4",
    "pytest=9",
    "python=3.12",
    "sed=4",
    "tar=1",
)
# The last that conda-forge offers for every x86-64 processor. Later ones need newer instructions.
_GLIBC = "2.28"
_LIBC = {"x86_64": "sysroot_linux-64", "aarch64": "sysroot_linux-aarch64"}

_UNWANTED = (
    "*-conda*-linux-gnu",
    "conda-meta",
    "compiler_compat",
    "include",
    "man",
    "share/doc",
    "share/info",
    "share/locale",
    "share/man",
    "lib/**/*.a",
    "lib/**/__pycache__",
    "lib/perl5",
    "lib/python3.*/idlelib",
    "lib/python3.*/test",
    "bin/perl*",
    "bin/cpan*",
)
_FOLDERS = {"etc": 0o755, "home": 0o755, "root": 0o700, "run": 0o755, "var": 0o755}
_FOLDERS |= {"opt": 0o755, "tmp": 0o1777, "var/tmp": 0o1777, "usr/local/bin": 0o755}
_LINKS = {"bin": "usr/bin", "sbin": "usr/bin", "lib": "usr/lib", "lib64": "usr/lib"}
_LINKS |= {"usr/lib64": "lib", "usr/bin/sh": "bash", "usr/bin/awk": "gawk"}
_FILES = {
    "etc/passwd": "root:x:0:0::/root:/bin/bash\nnobody:x:65534:65534::/:/bin/false\n",
    "etc/group": "root:x:0:\nnogroup:x:65534:\n",
    "etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
    "etc/os-release": 'ID=tmax-gym-starter\nPRETTY_NAME="tmax-gym starter image"\n',
}
# Without bytecode in the image, every fresh sandbox would compile pytest again. Hashes, because
# layers keep file times less exactly than bytecode records them.
_DOCKERFILE = """\
FROM scratch
COPY root/ /
ENV PATH=/usr/local/bin:/usr/bin:/bin LANG=C.UTF-8
RUN python3 -m compileall -qq -f -j0 --invalidation-mode checked-hash /usr/lib/python3.12; \\
    python3 -c "import ctypes, pytest, sqlite3, ssl"
"""
# Part of the key of this image, and of those built on it.
RECIPE = repr((_PACKAGES, _GLIBC, _UNWANTED, _FOLDERS, _LINKS, _FILES, _DOCKERFILE))


def make_context(context: Path) -> Path:
    """Fill a new folder with a Dockerfile and the files that it copies."""
    root = context / "root"
    usr = root / "usr"
    conda.install(
        [*_PACKAGES, f"{_LIBC[platform.machine()]}={_GLIBC}"], usr, _GLIBC, run_from="/usr"
    )
    _move_libc_into_place(usr)
    for pattern in _UNWANTED:
        for path in list(usr.glob(pattern)):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
    for name, text in _FILES.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(text)
    for name in _FOLDERS:
        (root / name).mkdir(parents=True, exist_ok=True)
    for path in root.rglob("*"):  # The user's umask must not shape the image.
        if not path.is_symlink():
            usual = 0o755 if path.stat().st_mode & 0o100 else 0o644
            path.chmod(_FOLDERS.get(str(path.relative_to(root)), usual))
    for name, target in _LINKS.items():
        if not os.path.lexists(root / name):
            (root / name).symlink_to(target)
    (context / "Dockerfile").write_text(_DOCKERFILE)
    return context


def _move_libc_into_place(usr: Path) -> None:
    """conda-forge's programs expect the system's libc; its only copy of one is a compiler's."""
    sysroot = next(usr.glob("*-conda-linux-gnu/sysroot"))
    for library in (sysroot / "lib64").glob("*.so.*"):
        if library.exists() and not os.path.lexists(usr / "lib" / library.name):
            shutil.copy(library, usr / "lib")
    for locale in sysroot.glob("usr/lib*/locale/C.utf8"):
        shutil.copytree(locale, usr / "lib/locale/C.utf8", dirs_exist_ok=True)
