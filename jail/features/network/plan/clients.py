"""The variables and files that point a jail's programs at its proxy and its authorities.

None of it depends on which programs the host has, so it serves any root file system.
"""

from jail.plan.planner import JailDraft
from jail.protocol.spec import OWN_FILES, StepKind

BUNDLE = f"{OWN_FILES}/ca.pem"
_JAVA_STORE = f"{OWN_FILES}/ca.jks"
_WGET_SETTINGS = f"{OWN_FILES}/wgetrc"
_APT_SETTINGS = f"{OWN_FILES}/apt.conf"

# No ALL_PROXY: a SOCKS URL there crashes httpx. Yarn 2 and later read only their own names.
_PROXY = (
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "http_proxy",
    "https_proxy",
    "YARN_HTTP_PROXY",
    "YARN_HTTPS_PROXY",
)
_NO_PROXY = ("NO_PROXY", "no_proxy")
TRUST_VARIABLES = (
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "PIP_CERT",
    "NODE_EXTRA_CA_CERTS",
    "CARGO_HTTP_CAINFO",
    "npm_config_cafile",
)
VARIABLES = (
    *_PROXY,
    *_NO_PROXY,
    *TRUST_VARIABLES,
    "NODE_USE_ENV_PROXY",
    "SYSTEM_WGETRC",
    "APT_CONFIG",
)


def use_proxy(draft: JailDraft, port: int, *, for_loopback: bool) -> None:
    """`for_loopback` says that `localhost` can mean the host's, which only the proxy reaches."""
    draft.variables |= dict.fromkeys(_PROXY, f"http://127.0.0.1:{port}")
    draft.variables["NODE_USE_ENV_PROXY"] = "1"
    for scheme in ("http", "https"):
        _set_java_property(draft, f"{scheme}.proxyHost", "127.0.0.1")
        _set_java_property(draft, f"{scheme}.proxyPort", str(port))
    # Maven 3.9 ignores those without this. A proxy in the user's settings.xml still wins.
    _set_java_property(draft, "aether.connector.http.useSystemProperties", "true")
    if for_loopback:
        _set_java_property(draft, "http.nonProxyHosts", "")
        # Node would otherwise send through the proxy what axios has already addressed to it.
        draft.variables |= dict.fromkeys(_NO_PROXY, f"127.0.0.1:{port}")
    else:
        draft.variables |= dict.fromkeys(_NO_PROXY, "localhost,127.0.0.1,::1")


def use_bundle(draft: JailDraft, bundle: str) -> None:
    draft.variables |= dict.fromkeys(TRUST_VARIABLES, BUNDLE)
    draft.files[BUNDLE] = bundle
    draft.file_kinds[BUNDLE] = StepKind.TRUST_BUNDLE


def replace_other_stores(draft: JailDraft) -> None:
    """For programs that read no trust variable. Needed only if the bundle adds to the system's."""
    # Each of these two is read first, so the user's own settings win.
    draft.variables |= {"SYSTEM_WGETRC": _WGET_SETTINGS, "APT_CONFIG": _APT_SETTINGS}
    draft.files[_WGET_SETTINGS] = f"ca_certificate = {BUNDLE}\n"
    draft.files[_APT_SETTINGS] = f'Acquire::https::CaInfo "{BUNDLE}";\n'
    _set_java_property(draft, "javax.net.ssl.trustStore", _JAVA_STORE)
    draft.files[_JAVA_STORE] = ""
    draft.file_kinds[_JAVA_STORE] = StepKind.JAVA_STORE


def _set_java_property(draft: JailDraft, name: str, value: str) -> None:
    draft.add_options("JAVA_TOOL_OPTIONS", f"-D{name}={value}")
