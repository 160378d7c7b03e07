"""A staged jail beside a host that goes on working."""

import os
import stat
import subprocess
import tarfile
import time

import jail

GIT = 'git() { command git -c user.name=Test -c user.email=test@example.com "$@"; }; '


def on_host(script):
    time.sleep(0.02)  # File times move in ticks.
    subprocess.run(["sh", "-ec", GIT + script], check=True, stdout=subprocess.DEVNULL)
    time.sleep(0.02)


def staged(script, during="true", after="true"):
    with jail.Jail("dev", stage=True) as j:
        j.run(["sh", "-ec", GIT + script], check=True)
        on_host(during)
    on_host(after)
    return jail.Stage(j.stage)


def unpack(archive, places):
    """tarfile makes no whiteout for an ordinary user, and sets no xattr."""
    with tarfile.open(archive) as tar:
        for member in tar:
            top, _, rest = member.name.partition("/")
            path = places[top] / rest
            if member.isdir():
                path.mkdir(parents=True, exist_ok=True)
            elif member.issym():
                path.symlink_to(member.linkname)
                continue
            elif member.ischr() or member.islnk():  # Whiteouts share an inode.
                os.mknod(path, stat.S_IFCHR, 0)
                continue
            else:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(tar.extractfile(member).read())
            for key, value in member.pax_headers.items():
                if key.startswith("SCHILY.xattr."):
                    os.setxattr(path, key.removeprefix("SCHILY.xattr."), os.fsencode(value))
            path.chmod(member.mode)
