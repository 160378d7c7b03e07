#!/bin/bash
# debian-tarball.sh FILE.tar: a Debian 12 root filesystem with apt. Needs root, on Debian 12.
set -euo pipefail
umask 022
# Whichever mirror this machine uses.
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
mmdebstrap --quiet --variant=apt --dpkgopt='path-exclude=/usr/share/'{doc,man,locale}'/*' \
    --include=acl,libcap2-bin bookworm "$1" "deb $mirror bookworm main"
