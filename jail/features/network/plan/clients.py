"""The variables and files that point a jail's programs at its proxy and its authorities.

None of it depends on which programs the host has, so it serves any root file system.
"""

from jail.features.loopback.addresses import OWN
from jail.plan import system
from jail.plan.planner import JailDraft
from jail.protocol.spec import OWN_FILES, StepKind

BUNDLE = f"{OWN_FILES}/ca.pem"
_JAVA_STORE = f"{OWN_FILES}/ca.jks"
_WGET_SETTINGS = f"{OWN_FILES}/wgetrc"
_APT_SETTINGS = f"{OWN_FILES}/apt.conf"

# No ALL_PROXY: a SOCKS URL there crashes httpx.
_PROXY = ("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy")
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
    "SYSTEM_WGETRC",
    "APT_CONFIG",
)


def use_proxy(draft: JailDraft, port: int) -> None:
    """The gateway serves the programs that do not read these."""
    draft.variables |= dict.fromkeys(_PROXY, f"http://127.0.0.1:{port}")
    own = ("localhost", ".localhost", system.HOSTNAME, "127.0.0.1", "0.0.0.0", "::1", OWN[0])
    draft.variables |= dict.fromkeys(_NO_PROXY, ",".join(own))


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
    draft.add_options("JAVA_TOOL_OPTIONS", f"-Djavax.net.ssl.trustStore={_JAVA_STORE}")
    draft.files[_JAVA_STORE] = ""
    draft.file_kinds[_JAVA_STORE] = StepKind.JAVA_STORE
