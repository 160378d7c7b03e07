"""Telling the user, when a package manager fails, which of their settings it had to do without."""

import re

from jail.features.packages.plan.planning import Carried
from jail.owner.part import Finished, Opening, Part
from jail.text import printable


class Causes(Part):
    def __init__(self, opening: Opening) -> None:
        self._problems = (opening.plan.facts.get(Carried) or Carried()).problems

    def review(self, finished: Finished, mark: int) -> None:
        if self._problems and finished.ending.exit_code != 0:
            seen = b"\n".join([*finished.argv, *finished.output]).decode(errors="replace")
            for signs, text in self._problems:
                if re.search(rf"\b({signs})\b", seen):
                    finished.warnings.append(printable(text))
