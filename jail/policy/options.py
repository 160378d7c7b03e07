"""The options that the command line and the Python API share, laid over a profile."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypedDict

from jail.errors import ProfileError
from jail.policy import schema, values
from jail.policy.profile import Profile, updated

StrPath = str | os.PathLike[str]
ProfileLike = StrPath | Profile
# An answer to a question. About a host, "always" is kept for the workspace.
Approval = bool | Literal["always", "downloads", "always downloads"]
NO_DIRECTORY = "/nonexistent"  # Stands for a current directory that is gone, and is not needed.


class Limits(TypedDict, total=False):
    """None leaves the profile's limit, and "none" lifts it."""

    timeout: float | str | None
    memory: int | str | None
    cpus: float | str | None
    processes: int | str | None
    max_output: int | str | None
    open_files: int | str | None
    file_size: int | str | None
    disk: int | str | None
    tmp_size: int | str | None


class Options(Limits, total=False):
    """Keyword arguments named as on the command line. None leaves the profile's value."""

    read: Sequence[StrPath]
    write: Sequence[StrPath]
    mount: Sequence[str]
    hide: Sequence[StrPath]
    home: str | None
    image: str | None
    root: bool | None
    image_user: str | int | None
    allow_exec: Sequence[StrPath]
    allow_syscall: Sequence[str]
    explain: bool
    env: Mapping[str, str] | None
    allow_host: Sequence[str]
    allow_port: Sequence[int]
    publish: Sequence[int | str]
    ask: Callable[[str, int], Approval] | bool | None
    confirm: Callable[[str], Approval] | None
    ssh_agent: bool | None
    scratch: bool
    stage: bool
    resume: str | None
    checkpoint: bool | None
    cwd: StrPath | None
    user: str | None
    agent_id: str | None
    task_id: str | None
    on_alert: Callable[[dict[str, Any]], object] | None
    on_record: Callable[[dict[str, Any]], object] | None


_PROFILE_KEYS = {
    "read": "files.read",
    "write": "files.write",
    "mount": "files.mounts",
    "hide": "files.hide",
    "home": "files.home",
    "checkpoint": "workspace.checkpoint",
    "image": "image.name",
    "root": "image.root",
    "image_user": "image.user",
    "allow_exec": "exec.allow",
    "allow_syscall": "syscalls.allow",
    "env": "env.set",
    "allow_host": "network.allow",
    "allow_port": "network.ports",
    "publish": "network.publish",
    "ssh_agent": "network.ssh_agent",
    **{name: f"limits.{name}" for name in Limits.__annotations__},
}


def _yes() -> bool:
    return True


class Hooks(NamedTuple):
    """What a jail needs from its caller while it runs. No plan depends on these."""

    ask: Callable[[str, int], Approval] | None = None
    agent_id: str | None = None
    task_id: str | None = None
    name: str | None = None  # Of a named jail.
    on_alert: Callable[[dict[str, Any]], object] | None = None
    on_record: Callable[[dict[str, Any]], object] | None = None
    say: Callable[[str], None] | None = None  # Shows an alert, in place of `logging`.
    observations: int | None = None  # With `Request.observe`, a descriptor to note paths in.
    takes_stored_answers: bool = True  # If the profile asks.
    verifying: bool = False  # Probes stay out of the log, and their canaries off the host's proxy.
    is_unused: bool = False  # It is built ahead, and records nothing until it is handed over.
    is_pooled: bool = False  # It waits in a pool until it is handed over.
    resume: str | None = None  # The stage to go on in: an id, or "last".
    confirm: Callable[[str], Approval] | None = None  # Asks about one request or signature.
    has_person: Callable[[], bool] = _yes  # Whether a question would reach anyone now.


class Request(NamedTuple):
    """A jail as the caller asked for it."""

    profile: Profile
    workspace: str
    user: str | None = None
    hide_options: tuple[str, ...] = ()
    hooks: Hooks = Hooks()
    observe: bool = False
    cwd: str | None = None  # Where commands start unless they say, from the workspace.
    scratch_from: str | None = None  # For a fork without an image, the digest of its workspace.
    is_open: bool = False  # The jail is planned again, to learn what else it should cover.
    needs_ssh_agent: bool = False  # It was asked for by an option, not merely by the profile.


def check_keywords(method: str, given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            advice = f"did you mean {values.nearest(name, known)!r}?"
            if name in Options.__annotations__:
                advice = "give it where you open the jail or pool"
            raise TypeError(f"{method}() got an unexpected keyword argument {name!r}; {advice}")


def request(
    profile: ProfileLike,
    workspace: StrPath | None,
    options: Mapping[str, Any],
    method: str = "Jail",
) -> Request:
    check_keywords(method, options, Options.__annotations__)
    base = profile if isinstance(profile, Profile) else Profile.load(profile)
    changes = _profile_changes(options)
    if base.allow_exec is None:
        changes.pop("allow_exec", None)  # Grants only add, and "any" already has them all.
    ask = None if _is_switch(options.get("ask")) else callback(options, "ask")
    if ask is not None or options.get("ask"):
        changes["ask"] = True
    if _given(options, "scratch", values.flag):
        changes["workspace_mode"] = "scratch"
    is_scratch = changes.get("workspace_mode", base.workspace_mode) == "scratch"
    resume = _resume(options.get("resume"))
    if _stage(options.get("stage")) or resume:
        if base.workspace_mode == "none":
            raise ProfileError(f"stage: profile {base.name} has no workspace")
        if is_scratch:
            raise ProfileError("stage: a scratch workspace has no host directory to be applied to")
        changes["workspace_mode"] = "stage"
    return Request(
        updated(base, changes),
        _workspace(workspace, is_scratch),
        _given(options, "user", values.text),
        changes.get("hide", ()),
        Hooks(
            ask,
            label(options, "agent_id"),
            label(options, "task_id"),
            on_alert=callback(options, "on_alert"),
            on_record=callback(options, "on_record"),
            resume=resume,
            confirm=callback(options, "confirm"),
        ),
        observe=schema.checked(values.flag, options.get("explain") or False, "explain"),
        cwd=_given(options, "cwd", values.path),
        needs_ssh_agent=changes.get("ssh_agent", False),
    )


def _given(options: Mapping[str, Any], name: str, check: Callable[[Any], Any]) -> Any:
    return None if options.get(name) is None else schema.checked(check, options[name], name)


def _profile_changes(options: Mapping[str, Any]) -> dict[str, Any]:
    return {
        schema.KEYS[key].field: schema.checked(schema.KEYS[key].check, options[name], name)
        for name, key in _PROFILE_KEYS.items()
        if options.get(name) is not None
    }


def adjusted(asked: Request, options: Mapping[str, Any]) -> Request:
    """`asked` with other limits, labels and callbacks."""
    hooks: dict[str, Any] = {name: label(options, name) for name in ("agent_id", "task_id")}
    hooks |= {name: callback(options, name) for name in options if name.startswith("on_")}
    return asked._replace(
        profile=updated(asked.profile, _profile_changes(options)),
        hooks=asked.hooks._replace(**{k: v for k, v in hooks.items() if v is not None}),
    )


def _is_switch(value: object) -> bool:
    """Any other value, such as "no", would pass for true."""
    return value is None or (isinstance(value, int) and value in (0, 1))


def _stage(value: object) -> bool:
    if not _is_switch(value):
        raise ProfileError(
            f"stage: {values.shown(value)} is not True or False. stage=True opens a new stage; "
            "to go on in an existing one, pass its id as resume= instead"
        )
    return bool(value)


def _resume(value: object) -> str | None:
    if value is None or (isinstance(value, str) and re.fullmatch("last|[0-9a-f]{12}", value)):
        return value
    raise ProfileError(
        f"resume: {values.shown(value)} is neither 'last' nor an id from `jail stages`"
    )


def callback(
    options: Mapping[str, Any], name: str, awaits: bool = False
) -> Callable[..., Any] | None:
    function: Callable[..., Any] | None = options.get(name)
    if function is None:
        return None
    import inspect

    if not callable(function):
        raise ProfileError(f"{name}: {values.shown(function)} is not a function")
    if not awaits and inspect.iscoroutinefunction(function):  # It would never run.
        raise ProfileError(f"{name}: jail does not await it, so it cannot be an async function")
    return function


def label(options: Mapping[str, Any], name: str) -> str | None:
    label: str | None = _given(options, name, values.text)
    if label is not None and len(label) > 200:
        raise ProfileError(f"{name}: longer than 200 characters")
    return label


def _workspace(given: StrPath | None, is_scratch: bool) -> str:
    path = "." if given is None else schema.checked(values.path, given, "workspace")
    path = os.path.expanduser(path)
    try:
        return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
    except FileNotFoundError:
        if is_scratch and given is None:
            return NO_DIRECTORY
        raise ProfileError("the current directory no longer exists") from None


def command(argv: object) -> list[bytes]:
    """Check a command and encode it as the kernel takes it."""
    if isinstance(argv, str | bytes | os.PathLike) or not isinstance(argv, Sequence):
        raise TypeError(
            "a command is a list of arguments, such as ['ls', '-l']: there is no implicit shell. "
            "For one, pass ['sh', '-c', script] under a profile that allows it"
        )
    try:
        encoded = [os.fsencode(argument) for argument in argv]
    except UnicodeEncodeError as error:
        raise ProfileError(f"an argument cannot be encoded: {error.reason}") from None
    if not encoded or not encoded[0]:
        raise ProfileError("the command is empty")
    for position, argument in enumerate(encoded):
        if b"\0" in argument:
            raise ProfileError(f"argument {position} of the command contains a NUL byte")
    return encoded
