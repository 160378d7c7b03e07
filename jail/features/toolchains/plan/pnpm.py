"""pnpm refuses to change a `node_modules` that was installed from a store at another path."""

import os
import re

from jail.plan.draft import Draft
from jail.plan.rules import Access, Rank, Rule, ancestors, within

VARIABLES = ("npm_config_store_dir", "pnpm_config_store_dir")
_RECORDED = re.compile(rb'^ *"?storeDir"?: *"?(/[^"\n]*)/v\d+"?,?$', re.MULTILINE)


def add(draft: Draft) -> None:
    """Give the jail an empty store of its own at the path of the host's, which it never sees."""
    modules = draft.host.read(f"{draft.workspace}/node_modules/.modules.yaml", 1 << 22)
    recorded = _RECORDED.search(modules)
    # Jailed code can write that file, so it only chooses among the usual places.
    if recorded is None or (store := os.fsdecode(recorded[1])) not in _usual_stores(draft):
        return
    if draft.host.resolve(store).path != store:
        return
    granted = (rule.path for rule in draft.rules_in_place if rule.from_host)
    if not any(within(path, store) or within(store, path) for path in granted):
        draft.rules.append(Rule(store, Access.PRIVATE, "pnpm's store, private", Rank.SYSTEM))
    draft.variables |= dict.fromkeys(VARIABLES, store)


def _usual_stores(draft: Draft) -> list[str]:
    host = draft.host
    data = host.variable("XDG_DATA_HOME") or f"{host.home}/.local/share"
    own = host.variable("PNPM_HOME") or f"{data}/pnpm"
    return [f"{own}/store", *(f"{path}/.pnpm-store" for path in ancestors(draft.workspace))]
