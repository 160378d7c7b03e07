"""Go. No project can set these, so the jail has those of `go env -w` as variables."""

import re

from jail.features.packages.plan import tools
from jail.features.packages.plan.carrier import Carrier
from jail.features.packages.plan.formats import Table

_FLAG = re.compile(r"--?(mod=\w+|modcacherw|trimpath|buildvcs(=\w+)?)")


def carry(carrier: Carrier) -> None:
    settings: Table = {}
    for path in tools.go_files(carrier.draft):
        settings = carrier.load(path, _parse)
    settings |= carrier.given
    if "GOPROXY" in carrier.given:
        carrier.origin = "your variables"
    kept = {key: settings[key] for key in tools.GO_KEYS if settings.get(key)}
    if settings.get("GOTOOLCHAIN") and not carrier.variable("GOTOOLCHAIN"):
        kept["GOTOOLCHAIN"] = settings["GOTOOLCHAIN"]
    if flags := list(filter(_FLAG.fullmatch, settings.get("GOFLAGS", "").split())):
        kept["GOFLAGS"] = " ".join(flags)
    methods = {method.strip() for method in settings.get("GOAUTH", "netrc").split(";")}
    carrier.uses_netrc = "netrc" in methods
    if "GOSUMDB" in kept:
        name, *urls = kept["GOSUMDB"].split() or [""]
        kept["GOSUMDB"] = " ".join([name, *map(carrier.source, urls)])
    # After `|` Go tries the next on any error, such as jail's refusal. After `,` only on a 404.
    proxies = [_proxy(carrier, word.strip()) for word in re.split("[,|]", kept.get("GOPROXY", ""))]
    if "GOPROXY" in kept:
        kept["GOPROXY"] = ",".join(proxies)
    carrier.variables |= kept
    if len(proxies) > 1:
        carrier.require_logins()
    if methods - {"netrc", "off", ""}:
        carrier.lost.append("Go gets no login from the commands in your GOAUTH; use ~/.netrc")


def _proxy(carrier: Carrier, word: str) -> str:
    if word in ("", "off", "direct"):
        return word
    return carrier.source(word if ":/" in word else f"https://{word}")


def _parse(text: str) -> Table:
    return dict(re.findall(r"(?m)^([A-Z]\w*)=(.*)$", text))
