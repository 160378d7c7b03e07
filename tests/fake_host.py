"""A host made of tables, for planning without touching a real file, variable or program."""

import errno
import os
import stat

from jail import places
from jail.plan.host import Host, walk
from jail.plan.machine import Account, Answer, Capacity, Machine, Places

ALICE = Account("alice", 1000, 1000, (), "/home/alice")
ROOT = Account("root", 0, 0, (), "/root")


class Special:
    """A file that is more than its text."""

    def __init__(self, mode, content=""):
        self.mode, self.content = mode, os.fsencode(content)


DIRECTORY = Special(stat.S_IFDIR | 0o755)
BARRED_DIRECTORY = Special(stat.S_IFDIR)
PROGRAM = Special(stat.S_IFREG | 0o755)
SOCKET = Special(stat.S_IFSOCK | 0o660)
DEVICE = Special(stat.S_IFCHR | 0o666)


def link(text):
    return Special(stat.S_IFLNK | 0o777, text)


def git_config(settings):
    """A file for which the fake git answers with `settings`. Spell keys as git prints them."""
    return "".join(f"fake-setting {key}={value}\n" for key, value in settings.items())


DEBIAN = {
    "/bin": link("usr/bin"),
    "/lib": link("usr/lib"),
    "/usr/lib": DIRECTORY,
    **{f"/usr/bin/{name}": PROGRAM for name in ("bwrap", "cat", "git", "sh")},
    "/etc/os-release": "ID=debian\n",
    "/tmp": DIRECTORY,
}


class FakeHost(Host):
    """`files` maps each path to its text or to a `Special`. The directories above are implied."""

    def __init__(self, files, variables=None, *, account=ALICE, others=()):
        variables = {"HOME": account.home, "PATH": "/usr/bin", **(variables or {})}
        super().__init__(FakeMachine(files, variables, account, others))


def _error(number, path):
    return OSError(number, os.strerror(number), path)


class FakeMachine(Machine):
    def __init__(self, files, variables, account, others):
        self.files, self.variables = {"/": DIRECTORY}, variables
        self._account, self._others = account, others
        for path, file in {account.home: DIRECTORY, **files}.items():
            self.put(path, file)

    def put(self, path, file):
        self.files[path] = file if isinstance(file, Special) else Special(0o100644, file)
        while (path := os.path.dirname(path)) not in self.files:
            self.files[path] = DIRECTORY

    def _find(self, path):
        directory, name = os.path.split(path)
        parent = walk(directory, self._mode, lambda link: self.files[link].content.decode())
        if parent.is_dir and not parent.mode & stat.S_IXUSR and parent.path != "/":
            raise _error(errno.EACCES, path)
        path = os.path.normpath(os.path.join(parent.path, name))
        if not parent.is_dir or path not in self.files:
            raise _error(errno.ENOENT, path)
        return path, self.files[path]

    def _mode(self, path):
        return self.files[path].mode if path in self.files else 0

    def uid(self):
        return self._account.uid

    def variable(self, name):
        return self.variables.get(name)

    def variable_names(self):
        return list(self.variables)

    def capacity(self):
        return Capacity(memory=32 << 30, cpus=16)

    def places(self):
        home = self.variables["HOME"]
        state = self.variables.get("XDG_STATE_HOME", f"{home}/.local/state")
        config = self.variables.get("XDG_CONFIG_HOME", f"{home}/.config")
        return Places(home, config, f"{state}/jail")

    def profile_dirs(self):
        own = f"{self.places().config_home}/jail/profiles"
        return own, "/etc/jail/profiles", places.shipped_profiles()

    def own_account(self):
        return self._account

    def account(self, user):
        return next((a for a in self._others if user in (a.name, str(a.uid))), None)

    def lstat(self, path):
        path, file = self._find(path)
        inode, owner = list(self.files).index(path) + 1, self._account
        fields = (file.mode, inode, 1, 1, owner.uid, owner.gid, len(file.content), 0, 0, 0)
        # A directory's time moves with each new file, anywhere.
        return os.stat_result(fields, {"st_ctime_ns": len(self.files)})

    def lexists(self, path):
        return self.access(path, os.F_OK)

    def readlink(self, path):
        return self._find(path)[1].content.decode()

    def access(self, path, mode):
        try:
            return self._find(path)[1].mode >> 6 & mode == mode
        except OSError:
            return False

    def directory_identity(self, path):
        return None

    def read(self, path, limit, offset):
        return self._find(path)[1].content[offset : offset + limit]

    def links(self, directory):
        files = {name: self.files[f"{directory}/{name}"] for name, _ in self.entries(directory)}
        return [(name, f.content.decode()) for name, f in files.items() if stat.S_ISLNK(f.mode)]

    def regular_files(self, directory):
        names = [name for name, _ in self.entries(directory)]
        return [name for name in names if stat.S_ISREG(self.files[f"{directory}/{name}"].mode)]

    def entries(self, directory, *, enter=False):
        if not self._find(directory)[1].mode & stat.S_IRUSR:
            raise _error(errno.EACCES, directory)
        for path, file in self.files.items():
            if path != "/" and os.path.dirname(path) == directory:
                yield os.path.basename(path), stat.S_ISDIR(file.mode)

    def listing(self, directory):
        return dict(self.entries(directory)), dict(self.links(directory))

    def run(self, command, env, stdin, seconds):
        """Git, as far as `git config --file - --list -z` goes. Anything else fails."""
        if list(command[1:4]) != ["config", "--file", "-"]:
            return Answer(False, b"")
        entries = []
        for line in stdin.decode().splitlines():
            if line.startswith("[file"):  # The reader puts one before each file.
                entries.append(f"{line.strip('[]')}.begins")
            elif line.startswith("fake-setting "):
                entries.append(line.removeprefix("fake-setting ").replace("=", "\n", 1))
        return Answer(True, "".join(f"{entry}\0" for entry in entries).encode())
