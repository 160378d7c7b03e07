"""What changes in a plan when an image replaces the host's system directories."""

import os
import stat
from collections.abc import Iterator, Sequence

from jail.errors import ProfileError, SetupError
from jail.features.images import foreign, subordinate
from jail.features.images.plan import settings
from jail.features.images.plan.tree import ImageTree, is_in_image
from jail.features.images.plan.verdicts import ImageRoot
from jail.features.images.storage import store
from jail.features.images.storage.store import Image
from jail.features.network.plan import clients
from jail.linux.id_maps import IdMaps
from jail.linux.landlock_rights import PathRule, Right
from jail.plan import system
from jail.plan.host import Host
from jail.plan.plan import Plan
from jail.plan.planner import JailDraft, Planner
from jail.plan.rules import Access, Rank, Rule, Rules, ancestors, decide, within
from jail.policy.options import Request
from jail.protocol.spec import Allow, Spec, Step, StepKind, made_in_image

_HOST_SYSTEM = (*system.DIRECTORIES, "/etc")
_TEMPORARY = ("/tmp", "/var/tmp")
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
            "for a user of the image, use --as"
        )


def _find(host: Host, name: str) -> Image:
    state_dir = host.resolve(host.state_dir).path
    if store.DIGEST.fullmatch(name):
        host.exists(store.record_path(state_dir, name))
    else:  # The plan goes stale when the name is given to another image.
        host.read(store.name_path(state_dir, name))
    return store.find(state_dir, name)


class ImagePlanner(Planner):
    def __init__(self, draft: JailDraft) -> None:
        super().__init__(draft)
        self._profile = profile = draft.profile
        if profile.image is None:
            raise ProfileError("--root and --as work only with an image: add --image NAME")
        _refuse_what_cannot_work(draft.request)
        self.image = _find(draft.host, profile.image)
        draft.other_root = ImageRoot(self.image.layers)
        self._tree = ImageTree(self.image.layers)
        draft.who = settings.account(self._tree, draft.who, profile.has_root)
        if profile.has_lasting_home:
            draft.who = draft.who._replace(home=system.HOME)
        elif home := dict(self.image.env).get("HOME"):
            draft.who = draft.who._replace(home=home)

    def add_defaults(self) -> None:
        self._users = self._find_users()

    def _find_users(self) -> IdMaps | subordinate.Lack | None:
        """None for a jail without root, which has the one user that every jail has."""
        image, has_root = self.image, self._profile.has_root
        if not has_root and (image.ids is None or self._has_plain_layer()):
            return None
        found = subordinate.find(self.draft)
        if image.ids and isinstance(found, subordinate.Lack):
            raise SetupError(
                f"files of the image {store.display_name(image)} have other owners, and {found}; "
                "or import it again, which gives them all to root"
            )
        if isinstance(found, IdMaps):
            store.check_ids(image, found.ranges)
        if has_root and isinstance(found, IdMaps) and image.lost_owners:
            self.draft.warnings.append(
                f"the image {store.display_name(image)} was stored without its files' owners; "
                "import it again to have them"
            )
        return found if has_root else None

    def _has_plain_layer(self) -> bool:
        state_dir = self.draft.host.resolve(self.draft.host.state_dir).path
        plain = store.layer_path(state_dir, store.plain_layer_id(self.image.digest))
        return self.draft.host.exists(plain)

    def before_settling(self) -> None:
        """Take out what jail offers unasked from the host's system."""
        draft = self.draft
        draft.rules = [rule for rule in draft.rules if not self._replaces(rule)]
        draft.links = {k: text for k, text in draft.links.items() if not _is_host_system(k)}

    def _replaces(self, rule: Rule) -> bool:
        if (rule.path, rule.access) == (system.HOME, Access.PRIVATE):
            # A private home lies in the layer, so that snapshots have it.
            return not self._profile.has_lasting_home
        if rule.path in _TEMPORARY and rule.access == Access.PRIVATE:
            return rule.rank == Rank.SYSTEM
        return rule.rank == Rank.SYSTEM and bool(rule.origin) and _is_host_system(rule.path)

    def adjust_files(self) -> None:
        draft = self.draft
        settings.add(draft, self._tree, isinstance(self._users, subordinate.Lack))
        # The image's variables, less those that lead to the proxy or the ssh agent.
        ours = draft.variables.keys() & {*clients.VARIABLES, "SSH_AUTH_SOCK"}
        variables = {name: value for name, value in self.image.env if name not in ours}
        draft.root_variables = {"PATH": _SEARCH_PATH} | variables | {"HOME": draft.who.home}
        if self._profile.workspace_mode == "none":
            draft.start_directory = self.image.working_dir or "/"
        elif self._profile.workspace_mode == "scratch":
            draft.start_directory = self.image.working_dir

    def adjust_spec(self, spec: Spec) -> Spec:
        if isinstance(self._users, IdMaps):
            self._refuse_foreign_grants(spec, self._users)
            spec = spec.with_syscalls(root=True, ids=None)._replace(id_maps=self._users)
        elif self._users:
            spec = spec.with_syscalls(root=True)
        # Rights add up along a path, so in an image the mounts alone keep a grant read-only.
        landlock = (*spec.landlock, PathRule("/", Right.READ | Right.WRITE | Right.EXECUTE))
        return spec._replace(steps=self._steps(self.draft.settled, spec.steps), landlock=landlock)

    def _refuse_foreign_grants(self, spec: Spec, maps: IdMaps) -> None:
        """Such a directory inside a grant is made read-only: see owner/foreign.py."""
        for step in spec.writable_on_host:
            found = self.draft.host.resolve(step.source) if step.source.startswith("/") else None
            if found and found.is_dir and foreign.is_unsafe(found.path, maps):
                raise ProfileError(
                    f"you could not delete what the image's users write in {found.path}, which is "
                    "not yours; grant a directory of your own, or grant this one read-only"
                )

    def conclude(self, plan: Plan) -> None:
        plan.facts.add(self.image)
        if isinstance(self._users, subordinate.Lack):
            plan.facts.add(self._users)

    def _steps(self, rules: Rules, steps: Sequence[Step]) -> tuple[Step, ...]:
        """`steps`, after the image and the directories that every jail needs."""
        self._warn_of_unhidden(rules)
        needed = [*self._missing_directories(rules), "/dev", "/proc"]
        needed = sorted(set(needed) - {step.target for step in steps})
        steps = [*(Step(StepKind.DIRECTORY, path) for path in needed), *steps]
        thin = set(made_in_image(steps))
        directories, rest = [], []
        for number, step in enumerate(steps):
            if number in thin and step.kind == StepKind.DIRECTORY:
                directories.append(self._fitted(step))
            elif step.target in settings.SCRIPTS:
                rest.append(step._replace(flags=Allow.EXECUTE))
            else:
                rest.append(step)
        directories.sort()  # Parents first, as the launcher makes them in this order.
        flags = Allow.WRITE | Allow.EXECUTE
        root = Step(StepKind.IMAGE, "/", self.image.digest, flags, self.image.layers)
        return (root, *directories, *rest)

    def _missing_directories(self, rules: Rules) -> Iterator[str]:
        """The home, the working directory and /tmp, as far as the image lacks them."""
        for wanted in filter(None, [self.draft.who.home, self.image.working_dir, *_TEMPORARY]):
            found = self._tree.resolve(wanted)
            nearest = next(filter(self._tree.mode, [*ancestors(found.path), "/"]))
            can_make = is_in_image(rules, found.path) and stat.S_ISDIR(self._tree.mode(nearest))
            if not found.mode and can_make and not self._tree.is_closed(nearest):
                yield from (found.path, *ancestors(found.path))
            elif not found.is_dir and wanted in (system.HOME, "/tmp"):
                # jail's directory takes the place of what is in its way.
                yield from (wanted, *ancestors(wanted))

    def _fitted(self, step: Step) -> Step:
        """A directory of jail's lies above the image, and stands in for whatever that has there."""
        mode = self._tree.mode(step.target)
        if mode and not stat.S_ISDIR(mode) and step.target not in ("/dev", "/proc"):
            self.draft.warnings.append(
                f"the image's {step.target} is not a directory, and no mount follows a link; "
                "the jail has a directory in its place"
            )
        is_scratch = step.target == self.draft.cwd and self._profile.image_user is not None
        return step._replace(source="1777") if step.target in _TEMPORARY or is_scratch else step

    def _warn_of_unhidden(self, rules: Rules) -> None:
        for given in (*self._profile.hide, *self._profile.protect):
            rule = decide(rules, os.path.dirname(given))
            if given.startswith("/") and rule is None and self._tree.resolve(given).mode:
                self.draft.warnings.append(
                    f"hide and protect apply to the host's files, and not to the image's {given}"
                )


def _is_host_system(path: str) -> bool:
    return any(within(path, directory) for directory in _HOST_SYSTEM)
