"""Covering the secret files that appear, or gain a secret, while a jail is open."""

import contextlib
import os
import shlex

from jail.errors import SetupError
from jail.features.covers.owner.part import Covers
from jail.features.secrets import judging
from jail.features.secrets.login_guard import LoginGuard
from jail.features.secrets.plan.planning import WHY, PlannedSecrets
from jail.linux import mounts
from jail.linux.descriptors import close_all, closing
from jail.owner.guard import Guard
from jail.owner.launcher import Launcher
from jail.owner.part import Finished, Opening
from jail.owner.watching import Watch
from jail.plan import walk
from jail.plan.file_marks import is_settled
from jail.plan.host import Host
from jail.plan.rules import Access, Rank, Rule, ancestors, names_in_jail, within
from jail.policy import secret_names

_MOST_FOLLOWED = 32


class Secrets(Guard):
    can_wait = True
    what_failed = "its secret files could not be kept hidden"

    def __init__(self, opening: Opening) -> None:
        super().__init__(opening)
        self._plan = plan = opening.plan
        self._planned, self._began = plan.facts[PlannedSecrets], opening.began
        self._may_write_state = not opening.asked.hooks.is_unused
        self._covers = next(part for part in opening.parts if isinstance(part, Covers))
        self._logins = next(part for part in opening.parts if isinstance(part, LoginGuard))
        self._state_dir = plan.host.resolve(plan.host.state_dir).path
        self._done = set(self._planned.covered)  # The host's paths that need no more looks.
        self._done.update(
            r.origin or "" for r in plan.rules.values() if r.rank > Rank.WORKSPACE and not r.is_dir
        )
        self._hidden = {rule.origin for rule in plan.rules.values() if rule.access == Access.HIDE}
        self._judged: dict[str, tuple[int, int]] = {}  # The inode and ctime of each public file.
        self._public: list[str] = []  # The files that have nothing to hide so far.
        self._watched_version = -1
        self._unwritten: dict[str, tuple[int, int]] = {}  # A descriptor and mtime of each cover.
        self._unread: set[str] = set()  # Those of them that hide a variable's value.

    @property
    def _walk(self) -> walk.Walk:
        return walk.shared(self._state_dir, [self._plan.workspace])

    def start(self, launcher: Launcher) -> None:
        if launcher.enforced.setdefault("secrets", "mounts") != "mounts":
            self._done.update(self._planned.masked)
        self._walk.refresh(since=self._began)
        self._cover_new(is_launch=True)
        with contextlib.suppress(OSError):  # It is only a cache.
            if self._may_write_state:
                self._walk.save(self._state_dir)
        self._open_covers(launcher.init_pid)
        self.begin_watching(launcher, _is_urgent)

    def _open_covers(self, init: int) -> None:
        """Their times tell whether a command has read or written them."""
        covered = self._planned.covered
        rules = [r for r in self._plan.rules.values() if r.origin in covered and not r.visible]
        for rule in rules[:_MOST_FOLLOWED]:
            path, root = rule.origin or "", f"/proc/{init}/root"
            with contextlib.suppress(OSError), closing(os.open(root, os.O_PATH)) as top:
                fd = mounts.open_path(rule.path[1:], top)
                self._unwritten[rule.path] = fd, os.fstat(fd).st_mtime_ns
                if judging.hides_values(path, covered[path]):
                    self._unread.add(rule.path)

    def check(self, changed: set[str] | None) -> None:
        self._walk.refresh(changed)
        self._cover_new(is_launch=False)

    def extend(self, watch: Watch) -> None:
        is_same = watch.is_complete and self._walk.version == self._watched_version
        self._watched_version = self._walk.version
        directories = [] if is_same else filter(self._is_searched, self._walk.paths())
        if watch.cover(directories, self._public):  # Try those again when their modes change.
            self._watched_version = -1

    def _is_searched(self, path: str) -> bool:
        is_visible = not self._hidden or self._hidden.isdisjoint((path, *ancestors(path)))
        return is_visible and judging.is_searched(self._plan.workspace, path)

    def _cover_new(self, *, is_launch: bool) -> None:
        files = [
            path for path in self._walk.files if path not in self._done and self._is_searched(path)
        ]
        templates = [path for path in files if secret_names.is_template(os.path.basename(path))]
        public, rules = [], dict[Rule, str]()
        for path in set(files).difference(templates):
            try:
                found = os.stat(path)
            except OSError:
                continue
            if self._judged.get(path) != (version := (found.st_ino, found.st_ctime_ns)):
                rules |= self._judge(path, templates, is_launch)
                self._judged[path] = version if is_settled(found.st_ctime_ns) else (0, 0)
            if path not in self._done:
                public.append(os.path.realpath(path))
        if rules and not self.opener.is_this_process:
            raise SetupError("a new one has come, which only the process that opened it can cover")
        if rules:
            self._logins.leave(rule.path for rule in rules)
        self._covers.restrict(rules, is_told=True)
        self._public = public
        self._logins.follow(self._walk)

    def _judge(self, path: str, templates: list[str], is_launch: bool) -> dict[Rule, str]:
        host, workspace = Host(), self._plan.workspace
        if path.endswith(walk.SERVERS_LOCK):
            directory, is_live = os.path.dirname(path), self._plan.profile.workspace_mode == "write"
            if not (is_live and (pid := judging.live_server(host, path))):
                return {}
            self._done.add(path)
            if not is_launch:
                self.warn(judging.server_warning(directory, pid))
            return {Rule(directory, Access.PROTECT, "", Rank.SAFEGUARD): ""}
        found = host.resolve(path)
        if not found.is_file or found.path in self._done or not within(found.path, workspace):
            return {}
        if (content := judging.cover_for(host, workspace, path, templates)) is None:
            return {}
        names = [found.path, *judging.other_names(host, self._walk.paths(), found.path)]
        self._done.update((path, *names))
        if not is_launch:
            self.warn(
                f"{path} has gained values that git does not have, and jail cannot tell from whom, "
                f"so it hides them now; to grant the file, add --write {shlex.quote(found.path)}"
            )
        return {Rule(name, Access.BLANK, WHY, Rank.SAFEGUARD, False): content for name in names}

    def review(self, finished: Finished, mark: int) -> None:
        with self.turn():
            now = {path: os.fstat(fd) for path, (fd, _) in self._unwritten.items()}
            written = [p for p, (_, at) in self._unwritten.items() if now[p].st_mtime_ns != at]
            read = [p for p in now if p in self._unread and p not in written and now[p].st_atime_ns]
            self._unread.difference_update(read)
            close_all([self._unwritten.pop(path)[0] for path in written])
        editing = " (or --write, to change it)" if finished.ending.exit_code else ""
        self._tell(
            "read {} without the hidden values; to grant them, add {}" + editing, read, "read"
        )
        self._tell(
            "wrote only to jail's copy of {}; to let it change yours, add {}", written, "write"
        )
        finished.warnings += self.take_warnings()

    def _tell(self, what: str, covers: list[str], access: str) -> None:
        """`covers` are paths in the jail. A grant lifts none that lies in one of `files.mounts`."""
        rules, names, options = self._plan.rules, dict[str, None](), dict[str, None]()
        for cover in covers:
            origin = rules[cover].origin or ""
            names[shlex.quote(name := os.path.relpath(origin, self._plan.workspace))] = None
            words = [f"--{access}", name]
            if cover in names_in_jail(rules, origin):
                words = ["--mount", f"{name}:{cover}" + (":rw" if access == "write" else "")]
            options[shlex.join(words)] = None
        if covers:
            self.warn(f"the command {what.format(', '.join(names), ' '.join(options))}")

    def close(self) -> None:
        super().close()
        with self.turn():
            close_all([self._unwritten.pop(path)[0] for path in list(self._unwritten)])


def _is_urgent(path: str) -> bool:
    above, _, name = path.rpartition("/")
    return walk.is_noted(above.rpartition("/")[2], name)
