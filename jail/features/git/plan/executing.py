"""Which of git's settings name a program or more configuration. The list follows git-config(1)."""

import re

from jail.features.git.plan.config_files import Setting
from jail.features.git.storage.settings import generic

# In these tables `*` stands for any subsection.
_COMMANDS = """
core.alternaterefscommand core.askpass core.editor core.gitproxy core.pager core.sshcommand
browser.*.cmd browser.*.path credential.helper credential.*.helper
diff.external diff.*.command diff.*.textconv difftool.*.cmd difftool.*.path
filter.*.clean filter.*.smudge filter.*.process gc.recentobjectshook
gpg.program gpg.*.program gpg.*.defaultkeycommand guitool.*.cmd hook.*.command imap.tunnel
instaweb.httpd interactive.difffilter man.*.cmd man.*.path
merge.*.driver mergetool.*.cmd mergetool.*.path remote.*.receivepack remote.*.uploadpack
sendemail.cccmd sendemail.headercmd sendemail.sendmailcmd sendemail.tocmd
sendemail.*.cccmd sendemail.*.headercmd sendemail.*.sendmailcmd sendemail.*.tocmd
sequence.editor tar.*.command trailer.*.cmd trailer.*.command uploadpack.packobjectshook
lfs.*.path lfs.*.args lfs.*.clean lfs.*.smudge
"""
_DIRECTORIES = "core.hookspath init.templatedir instaweb.modulepath"
# These choose a program by name, or decide which files git takes for configuration and scripts.
_SWITCHES = """
diff.tool diff.guitool merge.tool merge.guitool help.browser instaweb.browser web.browser
man.viewer pull.octopus pull.twohead remote.*.vcs branch.*.mergeoptions lfs.standalonetransferagent
core.worktree extensions.worktreeconfig protocol.allow protocol.*.allow
safe.barerepository safe.directory
"""
_COMMAND_KEYS, _DIRECTORY_KEYS, _SWITCH_KEYS = (
    frozenset(table.split()) for table in (_COMMANDS, _DIRECTORIES, _SWITCHES)
)
_BOOLEANS = ("", "0", "1", "true", "false", "yes", "no", "on", "off")
# An alias without `!` can still hand git a command, as in `rebase -x` or `-c core.pager=`.
_ALIAS_THAT_RUNS = (
    r"^-(c|-config-env|-exec-path)|\s-[a-z]*[xO]|\s--(exec|extcmd|open-files|\w+-(pack|filter|cmd))"
    r"|bisect\s+run|submodule\s.*foreach"
)


def command_line(setting: Setting) -> str | None:
    """The command that `setting` makes git run, if it is of that kind."""
    key, value = generic(setting.key), setting.value
    if key in _COMMAND_KEYS:
        return value.removeprefix("!")
    if key == "core.fsmonitor" or key.startswith("pager."):
        return None if value.lower() in _BOOLEANS else value
    if key.startswith("alias.") or key == "submodule.*.update":
        if value.startswith("!"):
            return value[1:]
        return f"git {value}" if re.search(_ALIAS_THAT_RUNS, value) else None
    if key in ("sendemail.smtpserver", "sendemail.*.smtpserver"):
        return value if value.startswith("/") else None
    if key in ("remote.*.url", "remote.*.pushurl", "submodule.*.url"):
        return _remote_helper(value)
    if key in ("url.*.insteadof", "url.*.pushinsteadof"):
        return _remote_helper(setting.key.removeprefix("url.").rpartition(".")[0])
    return None


def _remote_helper(url: str) -> str | None:
    transport, is_helper, address = url.partition("::")
    if not is_helper or "/" in transport or "[" in transport:  # Those are IPv6 addresses.
        return None
    return address if transport == "ext" else f"git-remote-{transport}"


def names_directory(setting: Setting) -> bool:
    """Whether the value is a directory whose files git runs."""
    return setting.key in _DIRECTORY_KEYS


def executes(setting: Setting) -> bool:
    return (
        setting.is_include
        or names_directory(setting)
        or generic(setting.key) in _SWITCH_KEYS
        or command_line(setting) is not None
    )
