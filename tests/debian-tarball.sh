#!/bin/bash
# debian-tarball.sh FILE.tar [--servers]: a Debian 12 root filesystem with apt.
# --servers adds what test_harbor_against_podman.py runs. Needs root, on Debian 12.
set -euo pipefail
umask 022
packages=acl,libcap2-bin
if [[ ${2-} == --servers ]]; then
    packages+=,curl,git,nginx-light,openssh-server,postgresql,procps,strace,sudo
fi
# Whichever mirror this machine uses.
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
mmdebstrap --quiet --variant=apt --dpkgopt='path-exclude=/usr/share/'{doc,man,locale}'/*' \
    --include="$packages" bookworm "$1" "deb $mirror bookworm main"
