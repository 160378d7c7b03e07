#!/bin/bash
# build.sh SUITE ARCHITECTURE KERNEL_PACKAGE DIR: makes DIR/vmlinuz and DIR/root.img.
# Needs root, on Debian 12 for amd64.
set -euo pipefail
suite=$1 architecture=$2 kernel=$3 here=$(dirname "$(realpath "$0")")
umask 022
mkdir -p "$4" && cd "$4"
rm -rf root kernel root.img ./*.deb

# Whichever mirror this machine uses. Without the security archive, Debian 12 has bubblewrap 0.8.
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
packages=$(grep -v '^#' "$here/packages" | xargs | tr ' ' ,)

# Java's install script needs the directory man1.
bootstrap() {
    TMPDIR=$PWD mmdebstrap --quiet --architectures="$architecture" \
        --dpkgopt='path-exclude=/usr/share/'{doc,man,locale}'/*' --dpkgopt=force-unsafe-io \
        --dpkgopt='path-include=/usr/share/man/man1' \
        "$@" "$suite" root "deb $mirror $suite main"
}

install_with_systemd() {
    # For the promises about images, ssh and the gateway, which the foreign guest does not run.
    packages+=,busybox-static,gcc,libc6-dev,musl-tools,openssh-client,openssh-server
    packages+=,postgresql-client,nodejs,default-jdk-headless
    [[ $suite == bookworm ]] || packages+=,apparmor,apparmor-profiles
    bootstrap --variant=apt --include="$packages"
    install -m 644 "$here/job.service" root/etc/systemd/system/
    systemctl --quiet --root=root enable job.service
    systemctl --quiet --root=root mask getty.target timers.target e2scrub_reap.service \
        ldconfig.service apparmor.service ssh.service
    touch root/etc/.updated root/var/.updated

    # The kernel is unpacked rather than installed: it boots with no initrd and needs few modules.
    apt-get download -qq "$(apt-cache depends "$kernel" | awk '/Depends: linux-image/ { print $2 }')"
    dpkg-deb -x ./*.deb kernel
}

# This machine cannot run another architecture's install scripts, so its packages are only
# unpacked. The guest then starts with our `init` instead of systemd.
unpack_foreign() {
    bootstrap --variant=extract --skip=check/qemu --include="$packages,$kernel,iproute2,mawk" \
        --include='?essential'
    mkdir -p kernel/boot root/{proc,sys,dev,run,home,root,opt,usr/local/{bin,sbin}}
    mv root/boot/vmlinuz-* kernel/boot
    mv root/lib/modules kernel
    for name in bin sbin lib; do
        cp -a "root/$name/." "root/usr/$name"
        rm -r "root/${name:?}"
        ln -s "usr/$name" "root/$name"
    done
    ln -s mawk root/usr/bin/awk
    cp root/usr/share/base-passwd/passwd.master root/etc/passwd
    cp root/usr/share/base-passwd/group.master root/etc/group
    install -m 755 "$here/init" root/usr/sbin/init.new
    mv root/usr/sbin/init{.new,}
    # Bytecode is the same on every architecture, and slow to make under emulation.
    /usr/bin/python3 -m compileall -qq -s root -p / root/usr/lib/python3{,.11} || true
}

if [[ $architecture == amd64 ]]; then install_with_systemd; else unpack_foreign; fi

cp kernel/boot/vmlinuz-* vmlinuz
release=$(basename kernel/boot/vmlinuz-* | cut -d- -f2-)
modules=root/usr/lib/modules/$release
mkdir -p "$modules"
find kernel \( -name 'overlay.ko*' -o -name 'binfmt_misc.ko*' -o -name 'modules.*' \
    -o -path '*/netfilter/*.ko*' -o -name '*_diag.ko*' -o -name '*crc32c*.ko*' \) \
    -exec cp {} "$modules" \;

useradd --prefix "$PWD/root" --create-home --uid 1000 --shell /bin/bash dev
useradd --prefix "$PWD/root" --system --user-group --no-create-home jail-worker
[[ $architecture != amd64 ]] || chroot root depmod "$release"
echo guest > root/etc/hostname
echo '127.0.0.1 localhost guest' > root/etc/hosts
: > root/etc/resolv.conf
echo 0123456789abcdef0123456789abcdef > root/etc/machine-id
install -m 755 "$here/job" root/usr/local/sbin/

echo 3072 > root/etc/root-mib
mke2fs -q -t ext4 -d root root.img "$(<root/etc/root-mib)M"
rm -rf root kernel ./*.deb
