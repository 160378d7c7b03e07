"""Links in the host's own layout, such as Silverblue's /home -> var/home."""

from jail.plan import bubblewrap, system
from jail.plan.draft import Draft
from jail.plan.rules import Access, Rules, decide, within


def to_grants(draft: Draft, rules: Rules) -> dict[str, str]:
    """The links that the launcher makes. Those in the jail's home let `~/path` reach a grant."""
    made, home = bubblewrap.top_links(draft), draft.host.home
    links = {link: text for link, text in _of_the_host(draft, rules).items() if link not in made}
    for path in [*links, *(rule.path for rule in rules.values() if rule.from_host)]:
        if within(path, home) and home != system.HOME and path not in draft.not_in_home:
            links.setdefault(system.HOME + path.removeprefix(home.rstrip("/")), path)
    return links


def _of_the_host(draft: Draft, rules: Rules) -> dict[str, str]:
    """The host's links that the jail needs, so that a granted path keeps each of its spellings."""
    granted = [rule.path for rule in rules.values() if rule.from_host]
    links = dict(draft.links)
    # The workspace comes from getcwd(), without links, but scripts in it spell it as $HOME does.
    home = draft.host.resolve(draft.host.machine.places().home)
    if draft.planted_link(home) is None and any(within(path, home.path) for path in granted):
        links.update(home.links)
    for found in map(draft.host.resolve, draft.host.search_path()):  # Such as ~/.nix-profile/bin.
        rule = decide(rules, found.path)
        if found.is_dir and rule and rule.from_host and draft.planted_link(found) is None:
            links.update(found.links)
    own = [*draft.files, *(rule.path for rule in rules.values() if rule.access == Access.PRIVATE)]
    for link in [link for link in links if any(within(path, link) for path in own)]:
        # The jail has a directory of its own here, as for /home/jail. So each entry gets a link.
        del links[link]
        target = draft.host.resolve(link).path
        for path in (*granted, *links):
            if path != target and within(path, target):
                name = path.removeprefix(target).lstrip("/").partition("/")[0]
                if not any(within(mine, f"{link}/{name}") for mine in own):
                    links[f"{link}/{name}"] = f"{target}/{name}"
    return links
