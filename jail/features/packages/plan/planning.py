"""Bringing the user's settings for package managers into a jail."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from jail import feature_table
from jail.features.network.plan.logins import Registries
from jail.features.packages.plan import tools
from jail.plan.plan import Plan
from jail.plan.planner import Planner

if TYPE_CHECKING:
    from jail.features.packages.plan.carrier import Carrier


class Carried(NamedTuple):
    variables: tuple[str, ...] = ()  # The names of those that the jail gets.
    problems: tuple[tuple[str, str], ...] = ()  # A tool's `signs`, and what to tell the user.


class PackagePlanner(Planner):
    """It loads a tool's module, and with it a parser, only if the user has settings for it."""

    def add_grants(self) -> None:
        """This early, since the proxy's plan needs the logins."""
        draft, self._carriers = self.draft, list["Carrier"]()
        if draft.profile.image is not None:
            return
        names = draft.host.variable_names(tools.PREFIXES)
        for tool in tools.ALL:
            own = [name for name in names if name.upper().startswith(tool.prefixes)]
            if own or any(draft.host.resolve(path).is_file for path in tool.files(draft)):
                carrier = feature_table.load("packages.plan.carrier.Carrier")(draft, tool, own)
                carrier.run(feature_table.load(f"packages.plan.{tool.module}.carry"))
                self._carriers.append(carrier)

    def add_files(self) -> None:
        for carrier in self._carriers:
            carrier.deliver()

    def conclude(self, plan: Plan) -> None:
        names = (name for carrier in self._carriers for name in carrier.variables)
        problems = ((c.tool.signs, text) for c in self._carriers for text in c.problems())
        if registries := self.draft.facts.get(Registries):
            plan.facts.add(registries)
        plan.facts.add(Carried(tuple(names), tuple(problems)))
