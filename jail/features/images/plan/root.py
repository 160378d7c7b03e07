"""What changes in a plan when an image replaces the host's system directories."""

import os
import stat
from collections.abc import Iterator, Sequence

from jail.errors import ProfileError
from jail.features.images.plan import settings as image_settings
from jail.features.images.plan.tree import ImageTree, is_in_image
from jail.features.images.storage import store
from jail.features.images.storage.store import Image
from jail.features.network.plan import clients
from jail.linux.landlock_rights import PathRule, Right
from jail.plan import system
from jail.plan.draft import Draft
from jail.plan.host import Account, Host
from jail.plan.rules import Access, Rank, Rules, decide, within
from jail.policy.options import Request
from jail.protocol.spec import Allow, Step, StepKind, made_in_image

_HOST_SYSTEM = (*system.DIRECTORIES, "/etc")
_SEARCH_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def _refuse_what_cannot_work(request: Request) -> None:
    profile = request.profile
    if profile.allow_exec is not None:
        raise ProfileError(
            f"profile {profile.name} has a program allowlist, which cannot hold where the command "
            'may rewrite every program; with an image use -p task, or exec.allow = "any"'
        )
    if request.user is not None:
        raise ProfileError(
            "--user cannot be used with an image, whose files belong to whoever imported it; "
            "import it and run jail as that user"
        )


def _find(host: Host, name: str) -> Image:
    state_dir = host.resolve(host.state_dir).path
    witness = store.witness(state_dir, name)
    if store.DIGEST.fullmatch(name):
        host.exists(witness)
    else:
        host.read(witness)  # The plan goes stale when the name is given to another image.
    return store.find(state_dir, name)


class ImageRoot:
    """The image's part in one plan."""

    # Rights add up along a path, so in an image the mounts alone keep a grant read-only.
    LANDLOCK = PathRule("/", Right.READ | Right.WRITE | Right.EXECUTE)

    def __init__(self, request: Request, host: Host, who: Account) -> None:
        _refuse_what_cannot_work(request)
        self._profile = profile = request.profile
        assert profile.image is not None
        self.image = _find(host, profile.image)
        self._tree = ImageTree(self.image.layers)
        self.who = image_settings.account(self._tree, who, profile.root)
        if profile.has_lasting_home:
            self.who = self.who._replace(home=system.HOME)
        elif home := dict(self.image.env).get("HOME"):
            self.who = self.who._replace(home=home)

    def replace_system(self, draft: Draft) -> None:
        """Take out what jail offers unasked from the host's system. Call before `settle`."""
        draft.rules = [
            rule
            for rule in draft.rules
            if not (rule.rank == Rank.SYSTEM and rule.origin and _is_host_system(rule.path))
        ]
        if not self._profile.has_lasting_home:  # It lies in the layer, so that snapshots have it.
            draft.rules = [
                rule
                for rule in draft.rules
                if (rule.path, rule.access) != (system.HOME, Access.PRIVATE)
            ]
        draft.links = {k: text for k, text in draft.links.items() if not _is_host_system(k)}

    def add_settings(self, draft: Draft, rules: Rules) -> None:
        """Call once all of jail's other files are in `draft`."""
        image_settings.add(draft, rules, self._tree, self._profile, self.who)

    def steps(self, draft: Draft, rules: Rules, steps: Sequence[Step]) -> tuple[Step, ...]:
        """`steps`, after the image and the directories that every jail needs."""
        self._warn_of_unhidden(draft, rules)
        needed = [*self._missing_directories(rules), "/dev", "/proc"]
        needed = sorted(set(needed) - {step.target for step in steps})
        steps = [*(Step(StepKind.DIRECTORY, path) for path in needed), *steps]
        thin = set(made_in_image(steps))
        fitted = [
            self._fitted(draft, step) if number in thin else step
            for number, step in enumerate(steps)
        ]
        # Parents first, as the launcher makes them in this order.
        directories = sorted(s for n, s in enumerate(fitted) if n in thin and _is_directory(s))
        rest = (s for n, s in enumerate(fitted) if not (n in thin and _is_directory(s)))
        flags = Allow.WRITE | Allow.EXECUTE
        root = Step(StepKind.IMAGE, "/", self.image.digest, flags, self.image.layers)
        return (root, *directories, *rest)

    def _missing_directories(self, rules: Rules) -> Iterator[str]:
        """The home and the working directory, as far as the image lacks them."""
        for wanted in filter(None, [self.who.home, self.image.working_dir]):
            found = self._tree.resolve(wanted)
            above = [found.path]
            while above[-1] != "/" and not self._tree.mode(above[-1]):
                above.append(os.path.dirname(above[-1]))
            if (
                not found.mode
                and is_in_image(rules, found.path)
                and stat.S_ISDIR(self._tree.mode(above[-1]))
            ):
                yield from _with_parents(found.path)
            elif not found.is_dir and wanted == system.HOME:  # In place of what is in its way.
                yield from _with_parents(wanted)

    def _fitted(self, draft: Draft, step: Step) -> Step:
        """What jail makes lies above the image, and stands in for whatever that has there."""
        mode = self._tree.mode(step.target)
        if _is_directory(step) and stat.S_ISDIR(mode):
            return step._replace(source=f"{stat.S_IMODE(mode):o}")
        if (
            _is_directory(step)
            and mode
            and step.target not in ("/dev", "/proc", "/tmp", "/var/tmp")
        ):
            draft.warnings.append(
                f"the image's {step.target} is not a directory, and no mount follows a link; "
                "the jail has a directory in its place"
            )
        return step

    def _warn_of_unhidden(self, draft: Draft, rules: Rules) -> None:
        for given in (*self._profile.hide, *self._profile.protect):
            rule = decide(rules, os.path.dirname(given))
            if given.startswith("/") and rule is None and self._tree.resolve(given).mode:
                draft.warnings.append(
                    f"hide and protect apply to the host's files, and not to the image's {given}"
                )

    def variables(self, draft: Draft) -> dict[str, str]:
        """The image's, less those that lead to the proxy or the ssh agent."""
        ours = draft.variables.keys() & {*clients.VARIABLES, "SSH_AUTH_SOCK"}
        variables = {name: value for name, value in self.image.env if name not in ours}
        return {"PATH": _SEARCH_PATH} | variables | {"HOME": self.who.home}

    def start_directory(self, workspace: str) -> str:
        """The workspace if it is the host's, and else the image's working directory."""
        if self._profile.workspace_mode == "none":
            return self.image.working_dir or "/"
        if self._profile.workspace_mode == "scratch":
            return self.image.working_dir or workspace
        return workspace


def _is_host_system(path: str) -> bool:
    return any(within(path, directory) for directory in _HOST_SYSTEM)


def _is_directory(step: Step) -> bool:
    return step.kind == StepKind.DIRECTORY


def _with_parents(path: str) -> Iterator[str]:
    while path != "/":
        yield path
        path = os.path.dirname(path)
