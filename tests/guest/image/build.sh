#!/bin/bash
# build.sh SUITE KERNEL_PACKAGE DIR: makes DIR/vmlinuz and DIR/root.img. Needs root, on Debian 12.
set -euo pipefail
suite=$1 kernel=$2 here=$(dirname "$(realpath "$0")")
umask 022
mkdir -p "$3" && cd "$3"
rm -rf root kernel root.img ./*.deb

# Whichever mirror this machine uses. Without the security archive, Debian 12 has bubblewrap 0.8.
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
packages=$(grep -v '^#' "$here/packages" | xargs | tr ' ' ,)
TMPDIR=$PWD mmdebstrap --quiet --variant=apt --include="$packages" \
    --dpkgopt='path-exclude=/usr/share/'{doc,man,locale}'/*' \
    "$suite" root "deb $mirror $suite main"

# The kernel is unpacked rather than installed: it boots with no initrd and needs two modules.
apt-get download -qq "$(apt-cache depends "$kernel" | awk '/Depends: linux-image/ { print $2 }')"
dpkg-deb -x ./*.deb kernel
cp kernel/boot/vmlinuz-* vmlinuz
release=$(basename kernel/boot/vmlinuz-* | cut -d- -f2-)
modules=root/usr/lib/modules/$release
mkdir -p "$modules"
find kernel \( -name 'overlay.ko*' -o -name 'binfmt_misc.ko*' -o -name 'modules.*' \) \
    -exec cp {} "$modules" \;
chroot root depmod "$release"

chroot root useradd --create-home --uid 1000 --shell /bin/bash dev
chroot root useradd --system --user-group --no-create-home jail-worker
echo guest > root/etc/hostname
echo '127.0.0.1 localhost guest' > root/etc/hosts
: > root/etc/resolv.conf
echo 0123456789abcdef0123456789abcdef > root/etc/machine-id
install -m 755 "$here/job" root/usr/local/sbin/
install -m 644 "$here/job.service" root/etc/systemd/system/
systemctl --quiet --root=root enable job.service
systemctl --quiet --root=root mask getty.target timers.target e2scrub_reap.service ldconfig.service
touch root/etc/.updated root/var/.updated

echo 2048 > root/etc/root-mib
mke2fs -q -t ext4 -d root root.img "$(<root/etc/root-mib)M"
rm -rf root kernel ./*.deb
