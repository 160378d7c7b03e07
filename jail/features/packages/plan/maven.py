"""Maven. The jail has the user's file and the installation's as one `~/.m2/settings.xml`."""

import re
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from jail.features.packages.plan import logins, tools
from jail.features.packages.plan.carrier import Carrier
from jail.features.packages.plan.logins import Header

_POLICY = dict.fromkeys(("enabled", "updatePolicy", "checksumPolicy"))
_REPOSITORY = dict.fromkeys(("id", "name", "url", "layout"))
_REPOSITORY_IN_FULL = {**_REPOSITORY, "releases": _POLICY, "snapshots": _POLICY}
_ACTIVATION = {
    "activeByDefault": None,
    "jdk": None,
    "os": dict.fromkeys(("name", "family", "arch", "version")),
    "property": dict.fromkeys(("name", "value")),
    "file": dict.fromkeys(("exists", "missing")),
}
# The elements that are kept. A profile's properties are not, as they often hold passwords.
_ELEMENTS = {
    "offline": None,
    "pluginGroups": {"pluginGroup": None},
    "activeProfiles": {"activeProfile": None},
    "mirrors": {"mirror": _REPOSITORY | dict.fromkeys(("mirrorOf", "mirrorOfLayouts", "blocked"))},
    "profiles": {
        "profile": {
            "id": None,
            "activation": _ACTIVATION,
            "repositories": {"repository": _REPOSITORY_IN_FULL},
            "pluginRepositories": {"pluginRepository": _REPOSITORY_IN_FULL},
        }
    },
}


def carry(carrier: Carrier) -> None:
    settings = Element("settings")
    servers: dict[str, tuple[Element, str]] = {}
    for path in reversed(tools.maven_files(carrier.draft)):  # The user's entries come first.
        if (found := carrier.load(path, lambda text: {"": _parse(text)}).get("")) is not None:
            properties = {p.tag: p.text or "" for p in found.iterfind(".//properties/*")}
            _merge(settings, _kept(carrier, found, _ELEMENTS, properties))
            for server in found.iterfind("servers/server"):
                servers.setdefault(_text(server, "id"), (server, path))
    if len(settings):
        carrier.write(tools.MAVEN_SETTINGS, ElementTree.tostring(settings, "unicode") + "\n")

    registries = settings.findall(".//url/..")
    for registry in registries:
        if entry := servers.get(_text(registry, "id")):
            server, carrier.origin = entry
            if header := _header(carrier, server):
                carrier.login(_text(registry, "url"), header)
    if sources := _searched_beside_central(settings):
        carrier.require_logins()
        carrier.require_hosts(sources)
    for name in sorted(servers.keys() - {_text(registry, "id") for registry in registries}):
        carrier.origin = servers[name][1]
        carrier.lose(name, "a project cannot choose its host; name the repository in that file")


def _parse(text: str) -> Element:
    try:
        root = ElementTree.fromstring(text.strip())
    except ElementTree.ParseError:
        raise ValueError("not XML") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
    return root


def _text(element: Element, path: str) -> str:
    return (element.findtext(path) or "").strip()


def _expanded(carrier: Carrier, text: str, properties: dict[str, str]) -> str:
    known = properties | {"user.home": carrier.draft.host.home}
    text = re.sub(r"\$\{([^}]+)\}", lambda found: known.get(found[1], found[0]), text)
    return re.sub(r"\$\{env\.(\w+)\}", lambda found: carrier.expand(f"${{{found[1]}}}"), text)


def _kept(carrier: Carrier, element: Element, schema: object, known: dict[str, str]) -> Element:
    copy = Element(element.tag)
    if isinstance(schema, dict):
        copy.extend(_kept(carrier, c, schema[c.tag], known) for c in element if c.tag in schema)
    elif element.tag == "url":
        copy.text = carrier.source(_expanded(carrier, (element.text or "").strip(), known))
    else:
        copy.text = (element.text or "").strip()
    return copy


def _merge(strong: Element, weak: Element) -> None:
    for group in weak:
        if (own := strong.find(group.tag)) is not None:
            taken = {entry.findtext("id") for entry in own} - {None}
            own.extend(entry for entry in group if entry.findtext("id") not in taken)
        elif len(group) or group.text:
            strong.append(group)


def _header(carrier: Carrier, server: Element) -> Header | None:
    def value(element: Element, name: str) -> str:
        return _expanded(carrier, _text(element, name), {})

    name, password = _text(server, "id"), value(server, "password")
    headers = server.findall("configuration/httpHeaders/property")
    if "${" in password:
        carrier.lose(name, "it needs a variable that is not set")
    elif re.search(r"(?<!\\)\{.+\}", password):
        carrier.lose(name, "jail does not decrypt passwords; give it as ${env.NAME}")
    elif password:
        return logins.basic(value(server, "username"), password)
    elif len(headers) == 1:
        return logins.raw(value(headers[0], "value"), _text(headers[0], "name"))
    elif headers:
        carrier.lose(name, "it has more than one header")
    return None


def _searched_beside_central(settings: Element) -> list[str]:
    """The repositories that Maven would pass over if it could not reach them."""
    mirrors = [m for m in settings.iterfind("mirrors/mirror") if _text(m, "blocked") != "true"]
    active = {entry.text for entry in settings.iterfind("activeProfiles/*")}
    urls = []
    for profile in settings.iterfind("profiles/profile"):
        is_default = _text(profile, "activation/activeByDefault") == "true"
        if is_default or _text(profile, "id") in active:
            for repository in profile.iterfind("*/*/url/.."):
                serving = (m for m in mirrors if _mirrors(m, _text(repository, "id")))
                urls.append(_text(next(serving, repository), "url"))
    central = [_text(mirror, "url") for mirror in mirrors if _mirrors(mirror, "central")][:1]
    return [] if set(urls) <= set(central) else urls


def _mirrors(mirror: Element, repository: str) -> bool:
    names = set(map(str.strip, _text(mirror, "mirrorOf").split(",")))
    return f"!{repository}" not in names and not names.isdisjoint({"*", "external:*", repository})
