"""How an installation is told from a project, which also has `bin`, `lib` and `share`."""

import os

from jail.plan import globs
from jail.plan.host import Host

# Never `etc`, `var` or all of `conf`, which hold settings and passwords.
_CODE = "bin lib lib64 libexec include share"
_JDK = f"{_CODE} release jmods jre conf/security conf/logging.properties"
# A file that only an installer writes, and the code that an installation with that file has.
_KINDS = {
    "pyvenv.cfg": f"{_CODE} pyvenv.cfg",
    "conda-meta/history": f"{_CODE} sbin ssl/cacert.pem ssl/cert.pem *-conda-linux-gnu",
    "Cellar/*/*/INSTALL_RECEIPT.json": f"{_CODE} Cellar opt sbin etc/ca-certificates/cert.pem",
    "lib/jrt-fs.jar": _JDK,
    "jre/lib/rt.jar": _JDK,
    "lib/rt.jar": _JDK,
    "bin/m2.conf": f"{_CODE} boot conf/logging",
    "pkg/tool/*/compile": "bin lib pkg src VERSION go.env",
    "specifications/*.gemspec": "bin gems specifications extensions",
    "_internal/base_library.zip": "_internal",  # PyInstaller.
    "lib/std/std.zig": "lib",
    "host/fxr/*/libhostfxr.so": "host shared sdk sdk-manifests packs templates",  # .NET.
    "include/google/protobuf/descriptor.proto": "include/google",
    **dict.fromkeys(
        (
            "lib/python3.*/os.py",
            "lib/pypy3.*/os.py",
            "include/node/node.h",
            "lib/ruby/*/rubygems.rb",
            "lib/perl5/*/strict.pm",
            "include/php/main/php.h",
            "lib/rustlib/components",
            "lib/gcc/*/*/crtbegin.o",
            "lib/clang/*/include/stddef.h",
            "lib/erlang/releases/RELEASES",
            "lib/elixir/ebin/elixir.app",
            "lib/ghc-*/lib/settings",
            "lib/gradle-launcher-*.jar",
            "lib/kotlin-compiler.jar",
            "libexec/git-core/git-sh-setup",
            "share/cmake-*/Modules/CMake.cmake",
            "share/julia/base/Base.jl",
            "share/nvim/runtime/filetype.lua",
            "share/vim/vim*/filetype.vim",
            ".opam-switch/switch-config",
        ),
        _CODE,
    ),
}
# Managers that keep any kind of installation three levels below this file of theirs.
_MANAGERS = ("bin/sdkman-init.sh", "nvm.sh")
_ADD_ON = f"{_CODE} node_modules package.json *.jar *.so *.so.*"


def code_in(host: Host, prefix: str) -> str:
    """Patterns for the code below `prefix`. Empty, unless it proves to be an installation."""
    names = set(host.names(prefix))
    if ".git" in names:  # A project, even if someone has run `python -m venv .` there.
        return ""
    marks = (mark for mark in _KINDS if mark.partition("/")[0] in names)
    parts = [_KINDS[mark] for mark in marks if globs.existing(host, prefix, mark)]
    root = os.path.normpath(f"{prefix}/../../..")
    if any(host.resolve(f"{root}/{mark}").is_file for mark in _MANAGERS):
        parts.append(_CODE)
    if is_add_on(host, prefix):
        parts.append(_ADD_ON)
    return " ".join(dict.fromkeys(" ".join(parts).split()))


def is_add_on(host: Host, prefix: str) -> bool:
    """Whether root has installed it in /opt, for every user of the machine."""
    real = host.resolve(prefix)
    if not (real.is_dir and real.path.startswith(f"{host.resolve('/opt').path}/")):
        return False
    try:
        return host.machine.lstat(real.path).st_uid == 0 and real.mode & 0o005 == 0o005
    except OSError:
        return False
