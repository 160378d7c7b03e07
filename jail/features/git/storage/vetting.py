"""Telling the user's repositories from those that a jail made, and making the latter afresh.

A `.git` is the user's if it is on record as it stands, or if no jail could have written it since
the last look. Any other becomes a private repository, and the host gets a new one in its place.

Two things show when that happens during a command. A process whose working directory is inside the
`.git` can still use relative paths, but not the path that `pwd -P` gives. And git in another jail
on the same workspace can fail there for up to a second, until that jail has the mount too.
"""

import contextlib
import itertools
import os
import re
import shlex
import stat
from collections.abc import Callable, Container, Iterator

from jail.errors import JailError
from jail.features.git.storage import layout, planted, settings
from jail.features.git.storage.layout import HOST, Place
from jail.features.git.storage.running import Git, configure, parse_settings
from jail.features.git.storage.setup import Setup
from jail.features.git.storage.vetted import identity
from jail.linux.opened_directories import OpenedDirectories
from jail.linux.tree import Tree, is_unsearchable
from jail.policy.executed import SETTINGS_FILES
from jail.policy.set_aside import SUFFIX

# What `git init`, `git fetch` and `git clone` make before there is an index.
_OF_A_BEGINNING = (
    r"(HEAD|FETCH_HEAD|config|description|packed-refs|shallow|index(?=\.lock))(\.lock|\.new)?"
    r"|branches|hooks|info|logs|objects|refs|reftable|shallow_\w{6}|t\w{6}"
)
_OF_ANOTHER = r"(.*/)?\.git|.*/(objects|commondir)"  # Paths in a `.git` that mark a repository.


@contextlib.contextmanager
def made_writable(*directories: str) -> Iterator[None]:
    """A command can take the write permission away, so that what it has planted cannot move."""
    with OpenedDirectories(stat.S_IWUSR) as opened:
        for each in directories:
            opened.open(each)
        yield


def open_directories(top: str, left_out: Container[str | None] = ()) -> None:
    """Give the user every right in a tree that a command made, and that jail is to take over."""
    pending = [top]
    while pending:
        found = HOST.stat(path := pending.pop())
        if found and stat.S_ISDIR(found.st_mode) and path not in left_out:
            if found.st_mode & 0o700 != 0o700:
                HOST.chmod(path, stat.S_IMODE(found.st_mode) | 0o700)
            pending += (f"{path}/{name}" for name in HOST.names(path))


def set_aside(path: str, *, beside: str | None = None) -> str:
    """Rename what the host's git would obey, to a name like its own or `beside`. Returns that."""
    like = beside or path
    with made_writable(os.path.dirname(path), os.path.dirname(like)):
        for number in itertools.chain([""], itertools.count(2)):
            with contextlib.suppress(FileExistsError):
                HOST.move(path, aside := f"{like}{SUFFIX}{number}")
                return aside
    raise AssertionError


def how_to_accept(aside: str, path: str) -> str:
    """Not by `mv`, which would put a directory into a mount point or another of that name."""
    copying = shlex.join(["cp", "-aT", aside, path])
    name = os.path.basename(aside)
    return f"to accept it, read it, close your jails, run `{copying}`, and delete {name}"


def bare_identity(path: str) -> dict[str, object]:
    found: dict[str, object] = {name: identity(f"{path}/{name}") for name in layout.OBEYED}
    hooks = [[name, each.st_ino, each.st_ctime_ns] for name, each in Tree(path).walk("hooks")]
    return found | {"hooks": sorted(hooks)}


def _may_be_or_hide_a_program(found: os.stat_result) -> bool:
    if stat.S_ISDIR(found.st_mode):
        return is_unsearchable(found.st_mode)
    return bool(found.st_mode & 0o111)


def obeyed(given: Setup, git_dir: Tree, *, may_name_work_tree: bool = False) -> list[str]:
    """Those of its parts by which git there could run a program.

    `core.worktree` is such a way: git enters the submodules there, which jail has not searched.
    """
    is_inert = _is_inert(given, git_dir, may_name_work_tree)
    hooks = (name for name, found in git_dir.walk("hooks") if _may_be_or_hide_a_program(found))
    can_run = {
        "commondir": git_dir.stat("commondir") is not None,
        "config.worktree": git_dir.stat("config.worktree") is not None,
        "hooks": any(not name.endswith(".sample") for name in hooks),
        "config": git_dir.stat("config") is not None and not is_inert,
    }
    return [name for name in layout.OBEYED if can_run[name]]


def disarm(given: Setup, path: str, known: object) -> dict[str, str]:
    """Set aside what is new in a git directory, and could run. It may be a tracked fixture.

    Returns the new path of each, by its old one.
    """
    now, before = bare_identity(path), known if isinstance(known, dict) else {}
    names = (name for name in obeyed(given, Tree(path)) if now[name] != before.get(name))
    return {each: set_aside(each) for each in [f"{path}/{name}" for name in names]}


def _is_inert(given: Setup, git_dir: Tree, may_name_work_tree: bool) -> bool:
    content = git_dir.read("config", 1 << 20)
    with contextlib.suppress(JailError):
        if content is not None and given.git:
            values = settings.by_key(parse_settings(given, content))
            if "core.worktree" in values and not may_name_work_tree:
                return False
            own = (key for key in values if not settings.never_crosses(key))
            return all(settings.is_inert_in_a_clone(key, values[key]) for key in own)
    return False


def _init(given: Setup, directory: str, like: Tree, work_tree: str | None) -> None:
    """An empty repository, with the user's own template, and the hash function of `like`."""
    values = dict(parse_settings(given, like.read("config", 1 << 20) or b""))
    name = "sha256" if values.get("extensions.objectformat") == "sha256" else "sha1"
    Git(given, "/", {"GIT_DIR": directory})("init", "-q", "--bare", f"--object-format={name}")
    git = Git(given, "/", {"GIT_DIR": directory})
    for key, value in (("bare", "false"), ("logallrefupdates", "true"), ("worktree", work_tree)):
        if value:
            git("config", "--local", f"core.{key}", value)
    git("config", "--local", settings.MADE_BY_JAIL, "true")


def is_repository(git_dir: Tree) -> bool:
    kinds = {"HEAD": "file", "config": "file", "objects": "directory", "refs": "directory"}
    return all(git_dir.kind(name) == kind for name, kind in kinds.items())


def _may_hold_another(git_dir: Tree) -> bool:
    """The walk enters no `.git`, but a link can lead the user into one."""
    return any(
        stat.S_ISLNK(found.st_mode)
        or is_unsearchable(found.st_mode)
        or re.fullmatch(_OF_ANOTHER, path, re.IGNORECASE | re.DOTALL)
        for path, found in git_dir.walk("")
    )


def is_only_begun(given: Setup, git_dir: Tree) -> bool:
    """Whether it has no checkout yet, and nothing by which the host's git could run a program."""
    if _may_hold_another(git_dir):
        return False
    names = git_dir.names("")
    if not ({"HEAD", "objects", "refs"} <= {*names} or "commondir" in names):
        return True  # Git takes it for no repository.
    is_known = all(re.fullmatch(_OF_A_BEGINNING, name) for name in names)
    return is_known and not obeyed(given, git_dir)


def remake_directory(
    place: Place,
    source: str,
    cover: Callable[[str, str], None],
    note: Callable[[str], None],
    *,
    is_in_use: bool,
) -> None:
    """`source` becomes the private side of `place`, and a new repository takes its name.

    While the new one has a temporary name, `cover` gets it empty, and `note` gets it whole. A mount
    that is put there moves along, so git in the jail never finds its repository missing.
    One that `is_in_use` is never copied: the jail has the same files before, during and after.
    """
    given, fresh = place.setup, f"{place.path}.jail-{os.urandom(6).hex()}"
    owned, private = Tree("", given.owner), source if is_in_use else place.stored_root
    open_directories(source)
    HOST.remove(place.stored_root)
    if not is_in_use:
        HOST.copy(source, owned, private)
    owned.make_directory(fresh)
    try:
        cover(fresh, private)
        if HOST.names(fresh):
            raise JailError("a command wrote to the one that was to take its place")
        _init(given, fresh, Tree(private), None)
        note(fresh)
        (HOST.exchange if source == place.path else HOST.move)(fresh, place.path)
    except BaseException:
        HOST.remove(fresh)
        raise
    if is_in_use:
        HOST.move(fresh, place.parked_root)
    else:
        HOST.remove(fresh)


def move_private_sides(moves: list[tuple[Place, Place]]) -> None:
    """Give what the store has for each first place to the second. Two may have changed places."""
    pairs = []
    for old, new in moves:
        pairs.append((old.stored_root, new.stored_root))
        for common in (new.path, *layout.module_git_dirs(new.path)):
            for path in (common, *layout.linked_git_dirs(common)):
                before = old._replace(path=old.root + path.removeprefix(new.root))
                pairs.append((before.records, new._replace(path=path).records))
    present = [(source, target) for source, target in pairs if HOST.stat(source)]
    for source, target in present:
        HOST.remove(f"{target}.new")
        HOST.rename(source, f"{target}.new")
    for _, target in pairs:
        HOST.remove(target)
    for _, target in present:
        HOST.rename(f"{target}.new", target)


def remove_locks_that_moved(place: Place) -> None:
    """A git of ours that was at work during the move could not release them by their old paths."""
    moved_ns = os.lstat(os.path.dirname(place.path)).st_ctime_ns
    for path, found in HOST.walk(place.path, {f"{place.path}/objects", place.parked_root}):
        if path.endswith(".lock") and found.st_ctime_ns <= moved_ns:
            HOST.remove(path)


def unpark(place: Place) -> None:
    """Move a parked private side to the store. Call while no jail has the store."""
    if HOST.kind(place.parked_root) != "directory":
        return
    if not HOST.stat(place.stored_root):
        try:
            HOST.rename(place.parked_root, place.stored_root)
        except OSError:  # The store is on another file system.
            HOST.remove(partial := f"{place.stored_root}.new")
            HOST.copy(place.parked_root, Tree("", place.setup.owner), partial)
            HOST.rename(partial, place.stored_root)
    HOST.remove(place.parked_root)


def remake_linked(place: Place, work_tree: str) -> None:
    """Give the host the git directory of a worktree or submodule that the jail has made."""
    given, common = place.setup, layout.common_dir_of(place.path)
    owned = Tree("", given.owner)
    if common == place.path:
        owned.make_directory(place.path)
        _init(given, place.path, place.private, os.path.relpath(work_tree, place.path))
        return
    host = place.host
    owned.make_directory(place.path)
    host.write("commondir", b"../..\n")
    host.write("gitdir", os.fsencode(f"{work_tree}/.git\n"))
    if os.path.isdir(f"{common}/reftable"):
        host.make_directory("reftable")
        host.write("refs/heads", b"this repository uses the reftable format\n")
    host.write(
        "HEAD",
        b"ref: refs/heads/.invalid\n"
        if host.stat("reftable")
        else b"ref: refs/heads/jail-unborn\n",
    )
    planted.git_to_write(given, place.path, "/")("symbolic-ref", "HEAD", "refs/heads/jail-unborn")


def move_work_tree(place: Place, work_tree: str) -> None:
    """As `git worktree move` does, and `git submodule update` or `git mv` for a submodule."""
    if layout.common_dir_of(place.path) != place.path:
        place.host.write("gitdir", os.fsencode(f"{work_tree}/.git\n"))
        return
    *_, file = f"{place.path}/config", *_naming_work_tree(place.setup, place.path)
    configure(place.setup, file, "core.worktree", [os.path.relpath(work_tree, place.path)])


def write_pointer(given: Setup, work_tree: str, names: str) -> None:
    """A new file, which no command has open."""
    Tree(work_tree, given.owner).write(".git", os.fsencode(f"gitdir: {names}\n"))


def work_tree_named_by(given: Setup, git_dir: str) -> str | None:
    """The work tree that one of the host's linked git directories names in turn."""
    if layout.common_dir_of(git_dir) != git_dir:
        back = layout.pointer(f"{git_dir}/gitdir")
        return back and os.path.dirname(os.path.normpath(os.path.join(git_dir, back)))
    named = [*_naming_work_tree(given, git_dir).values()]
    return os.path.normpath(os.path.join(git_dir, named[-1])) if named else None


def _naming_work_tree(given: Setup, git_dir: str) -> dict[str, str]:
    """Each file that sets `core.worktree`, with its value. The last decides."""
    found = {}
    for file in (f"{git_dir}/{name}" for name in SETTINGS_FILES):
        content = HOST.read(file, 1 << 20)
        if (
            content
            and given.git
            and (named := dict(parse_settings(given, content)).get("core.worktree"))
        ):
            found[file] = named
    return found
