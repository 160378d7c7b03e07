"""Verdicts for a jail on an image: what no grant has is the image's, and never the host's."""

import os
import stat
from typing import NamedTuple

from jail.features.images.plan.tree import ImageTree, is_in_image
from jail.plan import system
from jail.plan.host import walk
from jail.plan.plan import Plan
from jail.plan.rules import within
from jail.plan.verdicts import NOT_GRANTED, not_executable, on_host, programs_named
from jail.protocol.spec import StepKind, Supplied, made_in_image
from jail.reasons import Reason
from jail.result import Verdict


class ImageRoot(NamedTuple):
    """An image as a plan's `OtherRoot`."""

    layers: tuple[str, ...]

    def as_opened(self, supplied: Supplied) -> "ImageRoot":
        return ImageRoot((f"{supplied.layer_directory}/upper", *self.layers))

    def file_rule(self, plan: Plan, path: str) -> Verdict | None:
        if not is_in_image(plan.rules, path):
            return None
        is_system = any(within(path, top) for top in (*system.DIRECTORIES, "/etc", "/var", "/run"))
        # A command that does not find it in the image probably meant the host's.
        if not is_system and os.path.lexists(path) and not self.locate(plan, path)[1]:
            return Verdict(False, path, NOT_GRANTED, reason=Reason.NOT_GRANTED)
        return Verdict(True, path, "the image, under this jail's own layer")

    def locate(self, plan: Plan, given: str) -> tuple[str, int]:
        tree, steps = ImageTree(self.layers), plan.spec.steps
        links = {step.target: step.source for step in steps if step.kind == StepKind.LINK}
        made = {steps[number].target: steps[number].kind for number in made_in_image(steps)}

        def mode_of(path: str) -> int:
            if real := on_host(plan, path):
                return os.lstat(real).st_mode if os.path.lexists(real) else 0
            if path in links:
                return stat.S_IFLNK
            if made.get(path) == StepKind.DIRECTORY or not is_in_image(plan.rules, path):
                return stat.S_IFDIR
            return stat.S_IFREG if path in made else tree.mode(path)

        def text_of(link: str) -> str:
            real = on_host(plan, link)
            return os.readlink(real) if real else links.get(link) or tree.link_text(link)

        if given == "~" or given.startswith("~/"):
            given = plan.env["HOME"] + given[1:]
        found = walk(os.path.join(plan.start_directory, given), mode_of, text_of)
        is_known = on_host(plan, found.path) or is_in_image(plan.rules, found.path)
        return found.path, found.mode if is_known else 0

    def execution(self, plan: Plan, name: str, search: str | None) -> Verdict:
        files = programs_named(plan, name, search)
        for path, mode in files:
            if mode & 0o111:
                return self._runs(plan, path)
        if files:
            return not_executable(files[0][0])
        hint = f"the image {plan.profile.image} does not have it"
        return Verdict(False, name, "not found", hint, Reason.NOT_FOUND)

    def _runs(self, plan: Plan, path: str) -> Verdict:
        head = ImageTree(self.layers).read(path, 256) if is_in_image(plan.rules, path) else b""
        if head.startswith(b"#!") and (words := head[2:].partition(b"\n")[0].split()):
            interpreter = os.fsdecode(words[0])
            if "\0" in interpreter or not stat.S_ISREG(self.locate(plan, interpreter)[1]):
                hint = f"its interpreter {interpreter} is not in the image"
                return Verdict(False, path, "not found", hint, Reason.NOT_FOUND)
        return Verdict(True, path, 'exec.allow = "any"')
