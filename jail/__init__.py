"""Run untrusted commands in a closed-by-default Linux jail.

The names in ``__all__`` are the public interface. Submodules but `agents` are private.
"""

__version__ = "0.1.0"

TYPE_CHECKING = False
if TYPE_CHECKING:
    from jail.errors import (
        CommandError,
        DeniedError,
        JailError,
        ProfileError,
        SetupError,
        StageError,
    )
    from jail.policy.profile import Profile
    from jail.result import Denial, Result
    from jail.runtime.aio import AsyncJail, AsyncProcess
    from jail.runtime.jail import Jail, run
    from jail.runtime.pool import Pool
    from jail.runtime.process import Process
    from jail.runtime.stages import Applied, Stage, stages
    from jail.stage.changes import Change
    from jail.verifier.report import Check, Report
    from jail.verifier.run import verify

__all__ = [
    "Applied",
    "AsyncJail",
    "AsyncProcess",
    "Change",
    "Check",
    "CommandError",
    "Denial",
    "DeniedError",
    "Jail",
    "JailError",
    "Pool",
    "Process",
    "Profile",
    "ProfileError",
    "Report",
    "Result",
    "SetupError",
    "Stage",
    "StageError",
    "run",
    "stages",
    "verify",
]

# Each name is imported at first use: the fork server and the command line need few of them.
_HOMES = {
    "errors": "CommandError DeniedError JailError ProfileError SetupError StageError",
    "policy.profile": "Profile",
    "result": "Denial Result",
    "runtime.aio": "AsyncJail AsyncProcess",
    "runtime.jail": "Jail run",
    "runtime.pool": "Pool",
    "runtime.process": "Process",
    "runtime.stages": "Applied Stage stages",
    "stage.changes": "Change",
    "verifier.report": "Check Report",
    "verifier.run": "verify",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "agents":
            return __import__("jail.agents", fromlist=["Toolbox"])
        for module, names in _HOMES.items():
            if name in names.split():
                globals()[name] = getattr(__import__(f"jail.{module}", fromlist=[name]), name)
                return globals()[name]
        raise AttributeError(f"module 'jail' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
