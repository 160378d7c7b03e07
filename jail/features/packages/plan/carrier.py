"""What all tools' modules share: reading trusted files, and keeping only what is harmless."""

import os
import re
import shlex
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jail.features.network.plan.logins import Login, Registries
from jail.features.packages.plan import formats, logins, tools
from jail.features.packages.plan.errors import NotCarried
from jail.features.packages.plan.formats import Table
from jail.features.packages.plan.logins import Header, Url
from jail.plan import environment, untrusted
from jail.plan.planner import JailDraft
from jail.plan.rules import Access, Rank, ancestors, decide, within
from jail.plan.system import HOME

LARGEST_FILE = 1 << 20
# What a key holds. In a schema, a nested schema stands for a table, and the key "*" for any key.
PLAIN = "plain"  # Nothing secret, and no place on the host.
SOURCE = "source"  # A URL or a path that packages come from.
SOURCES = "sources"  # Several, with white space between them.
CONSTRAINTS = "constraints"  # The paths of files that limit versions, in pip's format.
AUTHORITY = "authority"  # The path of a file of certificates.
Schema = Mapping[str, Any]
_CONSTRAINT = r"""\w[\w.-]* *([\[<>=!~;][\w.,*+<>=!~;'"()\[\] -]*)?( +--hash=\w+:\w+)*"""


def plain(names: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), PLAIN)


class Carrier:
    """Takes one tool's settings into one jail."""

    def __init__(self, draft: JailDraft, tool: tools.Tool, names: list[str]) -> None:
        self.draft, self.tool = draft, tool
        self.given = {name: value for name in names if (value := self.variable(name))}
        self.variables: dict[str, str] = {}
        self.files: dict[str, str] = {}
        self.links: dict[str, str] = {}
        self.lost: list[str] = []  # Logins that the jail must do without, each with the reason.
        self.uses_netrc = False
        self.origin = "your variables"  # The file whose settings are being gone through.
        self._paths: list[str] = []  # Those that the settings name.
        self._stopped: str | None = None

    def run(self, carry: Callable[["Carrier"], None]) -> None:
        try:
            carry(self)
        except NotCarried as error:
            self._stopped = str(error)
        # Bad syntax, or a value of the wrong type. The error's own words could quote a secret.
        except (ValueError, TypeError, AttributeError, RecursionError):
            self._stopped = f"jail cannot make sense of {self.origin}; correct that"

    def variable(self, name: str) -> str | None:
        """The caller's value, or the placeholder if the profile makes it a credential."""
        own = (c.placeholder for c in self.draft.profile.credentials if c.env == name)
        value = self.draft.host.variable(name)
        return next(own, value)

    def expand(self, text: str) -> str:
        """Fill in ${NAME}, ${NAME?}, ${NAME-default} and ${NAME:-default}."""

        def value(found: re.Match[str]) -> str:
            name, sign, default = found.groups()
            known = self.variable(name)
            if known is None or (sign == ":-" and not known):
                return str(default) if sign else found[0]
            return known

        return re.sub(r"\$\{(\w+)(?:(:?-|\?)([^}]*))?\}", value, text)

    def load(self, path: str, parse: Callable[[str], Table]) -> Table:
        """The settings in a file of the user's, or none if it is absent."""
        draft, found = self.draft, self.draft.host.resolve(path)
        if not found.is_file:
            return {}
        self.origin = path
        if not draft.is_trusted(found):
            if self._is_shared(path) and not found.links:
                return {}
            tree = draft.earlier_tree(found)
            why = untrusted.reason(tree) if tree else "this jail could write it"
            raise NotCarried(f"{path} is not used, as {why}")
        return parse(self.text_of(path))

    def _is_shared(self, path: str) -> bool:
        """Whether the tool finds the file itself, as after `--write ~/.cargo`."""
        is_usual = path.startswith(f"{self.draft.host.home}/.")
        return is_usual and self.draft.is_workspace_or_writable(os.path.dirname(path))

    def text_of(self, path: str) -> str:
        host = self.draft.host
        data = host.read(path, LARGEST_FILE + 1)
        if len(data) > LARGEST_FILE:
            raise NotCarried(f"{path} is larger than 1 MiB")
        if host.resolve(path).path in host.barred:
            return ""  # The tool cannot read it outside either.
        encoding = "utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
        if "\0" in (text := data.decode(encoding, "replace")):
            raise ValueError("not text")
        return text.replace("\r\n", "\n")

    def keep(self, settings: object, schema: Schema, base: str = "") -> Table:
        """Those that `schema` lists, with their logins taken out. Paths start at `base`."""
        kept = {}
        for key, value in formats.table(settings).items():
            kind = schema.get(key, schema.get("*"))
            if kind == AUTHORITY:
                path = self._locate(str(value), base)
                if self.draft.accepts(self.draft.host.resolve(path), path):
                    self.trust(self.text_of(path))
            elif kind and value is not None:
                kept[key] = self._kept(value, kind, base)
        return kept

    def _kept(self, value: Any, kind: Any, base: str) -> Any:
        if isinstance(value, list):
            return [self._kept(item, kind, base) for item in value]
        if kind == SOURCES:
            return " ".join(self.source(word, base) for word in str(value).split())
        if kind == SOURCE:
            return self.source(value, base)
        if kind == CONSTRAINTS:
            return " ".join(map(self._constraints, str(value).split()))
        if kind != PLAIN:
            return self.keep(value, kind, base)
        if re.search(r"https?://[^/\s]*@", str(value)):
            raise NotCarried(f"{self.origin} has a login in a URL that is no registry's")
        return value

    def _constraints(self, path: str) -> str:
        """The path of a copy, if the file only limits versions. Any other needs a grant."""
        found = self.draft.host.resolve(path) if path.startswith("/") else None
        if found and found.is_file and self.draft.is_trusted(found):
            text = re.sub(r"(?m)(^|[ \t])#.*", "", self.text_of(path)).replace("\\\n", " ")
            lines = list(filter(None, map(str.strip, text.splitlines())))
            if all(re.fullmatch(_CONSTRAINT, line) for line in lines):
                copy = f"{tools.COPIES}/{self.tool.module}-constraints-{len(self.files)}.txt"
                self.files[copy] = "\n".join(lines) + "\n"
                return copy
        return self.source(path)

    def keep_variables(self, prefix: str, schema: Schema) -> Table:
        """Pass on PREFIX_SOME_KEY if `schema` has some-key. Returns those, by their keys."""
        self.origin, kept = "your variables", {}
        for name, value in self.given.items():
            if name.upper().startswith(prefix):
                key = name[len(prefix) :].lower().replace("_", "-")
                for item in self.keep({key: value}, schema).values():
                    kept[key] = self.variables[name] = item
        return kept

    def _locate(self, path: str, base: str) -> str:
        joined = path if path.startswith("~") else os.path.join(base, path)
        return os.path.normpath(self.draft.locate(joined))

    def source(self, text: object, base: str = "") -> str:
        """A registry's URL without its login, which goes to the proxy, or a directory's path."""
        if not isinstance(text, str):
            raise ValueError("a URL was expected")
        if "${" in text:
            raise NotCarried(f"a URL in {self.origin} needs a variable that is not set")
        url = Url.parse(text := text.strip())
        if url is None and "@" in text and not text.startswith(("/", ".", "~")):
            raise ValueError("a URL without its scheme")
        if url is None or url.scheme == "file":
            return self._local(text, url, base) if text else text
        if "?" in url.path or "#" in url.path:
            raise NotCarried(f"a URL in {self.origin} has a query, which may hold a token")
        if not re.fullmatch(r"([\w.-]+|\[[\w:.]+\])(:\d+)?", url.host):
            raise ValueError("not a host")  # As when a password has a slash in it.
        if url.scheme == "ssh" and ":" not in (url.userinfo or ""):
            return text
        if url.userinfo is not None:
            text = text.replace(f"{url.userinfo}@", "", 1)
        if header := self._login_of(url):
            self.login(text, header)
        return text

    def _local(self, text: str, url: Url | None, base: str) -> str:
        from urllib.parse import unquote

        if not (url or base or text.startswith(("/", "~"))):
            return text  # It starts wherever the tool is run.
        self._paths.append(path := unquote(url.path) if url else self._locate(text, base))
        return text if url else path

    def _login_of(self, url: Url) -> Header | None:
        from urllib.parse import unquote

        user, colon, password = map(unquote, (url.userinfo or "").partition(":"))
        if self.uses_netrc and not colon:
            origin = self.origin
            path = tools.named(self.draft, "NETRC") or f"{self.draft.host.home}/.netrc"
            machines, self.origin = self.load(path, formats.parse_netrc), origin
            entry = machines.get(url.host.lower()) or machines.get(
                url.host.lower().partition(":")[0]
            )
            if entry and user in ("", entry.get("login")):
                return logins.basic(entry.get("login", ""), entry.get("password", ""))
        return logins.basic(user, password) if user or password else None

    def login(self, registry: str, header: Header) -> str:
        """Have the proxy add `header` to downloads from `registry`. Returns a placeholder."""
        for credential in self.draft.profile.credentials:
            if header.value.removeprefix("Bearer ") == credential.placeholder:
                return credential.placeholder
        known = self.draft.facts.get(Registries) or Registries()
        placeholder = f"jail-placeholder-registry-{len(known.logins)}-value"
        if os.path.isabs(self.origin) and not within(self.origin, self.draft.workspace):
            why = "it holds a registry's login"  # It may lie in a grant, such as /usr.
            self.draft.restrict(self.origin, Access.BLANK, why, Rank.SAFEGUARD)
        if (url := Url.parse(registry)) is None:
            return placeholder
        server = url.server
        if url.scheme != "https":
            self.lose(server, "jail sends a login only over HTTPS")
        elif "${" in header.value or not header.is_sound:
            self.lose(server, "it needs a variable that is not set, or does not fit in a header")
        else:
            login = Login(server.host, server.port, url.path, *header, placeholder)
            self.draft.facts.add(known._replace(logins=(*known.logins, login)))
        return placeholder

    def lose(self, registry: object, why: str) -> None:
        self.lost.append(f"the login for {registry} in {self.origin} is not used: {why}")

    def trust(self, certificates: str) -> None:
        known = self.draft.facts.get(Registries) or Registries()
        self.draft.facts.add(known._replace(authorities=(*known.authorities, certificates)))

    def require_logins(self) -> None:
        """For a tool that takes a refusal for "not here", and goes on to the next registry."""
        if self.lost:
            raise NotCarried(self.lost.pop(0))

    def require_hosts(self, registries: Iterable[str]) -> None:
        """For a tool that passes over a registry that it cannot reach."""
        profile = self.draft.profile
        if not profile.has_network:
            return
        from jail.policy.hosts import Rules

        rules, missing = Rules(profile.reachable, profile.deny_hosts), []
        for url in filter(None, map(Url.parse, registries)):
            if url.scheme != "file":
                server = url.server
                is_forwarded = server.is_loopback and server.port in profile.ports
                if not (is_forwarded or rules.by_name(server).allowed):
                    missing.append(f"--allow-host {server}")
        if missing:
            raise NotCarried(
                "it would pass over a registry of yours that is not allowed, and take another's "
                f"packages; pass {' '.join(dict.fromkeys(missing))}"
            )

    def write(self, path: str, text: str) -> bool:
        """Give the jail this file, unless it would be empty."""
        if text:
            self.files[path] = text
        return bool(text)

    def write_system_config(self, name: str, text: str) -> None:
        """Below the jail's own home and the project in precedence."""
        if self.write(f"{tools.COPIES}/{name}", text):
            self.variables["XDG_CONFIG_DIRS"] = f"{tools.COPIES}:/etc/xdg"

    def write_linked(self, name: str, text: str, *links: str) -> None:
        if self.write(path := f"{tools.COPIES}/{name}", text):
            self.links |= dict.fromkeys(links, path)

    def deliver(self) -> None:
        """Put it all into the draft, whose rules have been settled."""
        draft = self.draft
        self._stopped = self._stopped or next(filter(None, self._obstacles()), None)
        if self._stopped:
            self.files |= {key: text for key, text in self.tool.stop.items() if key[0] == "/"}
            stops = {key: text for key, text in self.tool.stop.items() if key[0] != "/"}
            self.variables = _without(self.variables, stops) | stops
        draft.variables |= _without(self.variables, environment.granted(draft))
        draft.files |= {path: text for path, text in self.files.items() if not self._grant_at(path)}
        draft.own_links |= self.links

    def _obstacles(self) -> Iterable[str]:
        host = self.draft.host
        for path in self._paths:
            if (found := host.resolve(path)).mode and not self._shows(found.path):
                yield f"your settings name {path}; pass --read {shlex.quote(path)}"
        for path in self.files:
            if (granted := self._grant_at(path)) and not self._shows(self._on_host(path)):
                yield f"the grant of {granted} takes the place of its settings; grant less of that"

    def _shows(self, path: str) -> bool:
        rule = decide(self.draft.settled, path)
        return bool(rule and rule.from_host) or within(path, self.draft.workspace)

    def _on_host(self, path: str) -> str:
        return self.draft.host.home + path.removeprefix(HOME)

    def _grant_at(self, path: str) -> str | None:
        """The grant whose link in the jail's home is at or above `path`."""
        if not within(path, HOME):
            return None
        settled, real = self.draft.settled, self._on_host(path)
        above = (p for p in (real, *ancestors(real)) if within(p, self.draft.host.home))
        return next((p for p in above if p in settled and settled[p].from_host), None)

    def problems(self) -> list[str]:
        stopped = f"{self.tool.name} can download nothing in this jail: {self._stopped}"
        return [stopped] if self._stopped else list(dict.fromkeys(self.lost))[:5]


def _without(variables: dict[str, str], others: Iterable[str]) -> dict[str, str]:
    """npm takes a variable's name in either case."""
    taken = set(map(str.lower, others))
    return {name: value for name, value in variables.items() if name.lower() not in taken}
