"""Bubblewrap's command line. vendor-bwrap-notes.md gives the reason for each flag."""

from jail.errors import SetupError
from jail.plan import programs, system, untrusted
from jail.plan.draft import Draft
from jail.plan.host import Account
from jail.plan.rules import within
from jail.text import printable

INSTALL = "install it: `sudo apt-get install bubblewrap`, or your distribution's equivalent"
_NAMESPACES = ("user", "pid", "net", "ipc", "uts", "cgroup")


def arguments(draft: Draft, who: Account, system_dirs: list[str]) -> tuple[str, ...]:
    """Only system directories appear here: bubblewrap never mounts where jailed code wrote."""
    # Without the default directories: a PATH that lacks bubblewrap means what it says.
    search = draft.host.search_path() or list(system.DEFAULT_PATH)
    found = next(programs.which(draft, "bwrap", search), None)
    if found is None:
        _refuse_untrusted(draft, search)
        raise SetupError(f"bubblewrap (bwrap) is not on PATH; {INSTALL}")
    words = [found[1].path, *(f"--unshare-{name}" for name in _NAMESPACES), "--die-with-parent"]
    words += ["--uid", str(who.uid), "--gid", str(who.gid), "--hostname", system.HOSTNAME]
    words += ["--cap-drop", "ALL", "--proc", "/proc", "--dev", "/dev"]
    for directory in system_dirs:
        words += ["--ro-bind", directory, directory]
    for link, text in top_links(draft).items():
        words += ["--symlink", text, link]
    return tuple(words)


def _refuse_untrusted(draft: Draft, search: list[str]) -> None:
    for directory in search:
        found = draft.host.resolve(f"{directory}/bwrap")
        if found.is_program:
            tree = draft.earlier_tree(found)
            why = untrusted.reason(tree) if tree else f"jailed code could write it; {INSTALL}"
            raise SetupError(printable(f"refusing to run {directory}/bwrap: {why}"))


def top_links(draft: Draft) -> dict[str, str]:
    """Links such as /lib64, which the holder needs before the launcher has built anything."""
    tops = {"/" + directory.split("/")[1] for directory in system.DIRECTORIES}
    return {link: text for link, text in draft.links.items() if link in tops}


def holder(draft: Draft, system_dirs: list[str]) -> str:
    """A `cat` that bubblewrap can see. The name is kept, as a multi-call binary goes by it."""
    for directory, found in programs.which(draft, "cat", programs.trusted_path(draft)):
        for path in (f"{draft.host.resolve(directory).path}/cat", *(p for p, _ in found.links)):
            inside = (any(within(p, d) for d in system_dirs) for p in (path, found.path))
            if all(inside) and path.endswith("/cat"):
                return path
    raise SetupError("no `cat` was found in the system directories; jail needs it to stay open")
