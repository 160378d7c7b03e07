"""Run untrusted commands in a closed-by-default Linux jail.

The names in ``__all__`` are the public interface. Submodules but `agents` are private.
"""

from jail.version import VERSION as _VERSION

__version__ = _VERSION

TYPE_CHECKING = False
if TYPE_CHECKING:
    from jail.api.async_jail import AsyncJail as AsyncJail
    from jail.api.async_pool import AsyncPool as AsyncPool
    from jail.api.async_process import AsyncProcess as AsyncProcess
    from jail.api.cell import CellRecord as CellRecord
    from jail.api.jail import Jail as Jail, run as run
    from jail.api.pool import Pool as Pool
    from jail.api.process import Process as Process
    from jail.client.driver import Cancellation as Cancellation
    from jail.errors import (
        AlreadyRunningError as AlreadyRunningError,
        CommandError as CommandError,
        DeniedError as DeniedError,
        JailError as JailError,
        NotRunningError as NotRunningError,
        ProfileError as ProfileError,
        SetupError as SetupError,
        StageError as StageError,
    )
    from jail.features.images.api.importing import images as images, import_image as import_image
    from jail.features.images.building.api import build_image as build_image
    from jail.features.images.storage.store import Healthcheck as Healthcheck, Image as Image
    from jail.features.stage.api.stages import Applied as Applied, Stage as Stage, stages as stages
    from jail.features.stage.storage.changes import Change as Change
    from jail.policy.profile import Profile as Profile
    from jail.reasons import Reason as Reason
    from jail.result import (
        CommandInfo as CommandInfo,
        Denial as Denial,
        FileInfo as FileInfo,
        Hint as Hint,
        Result as Result,
        Transfer as Transfer,
        Usage as Usage,
        Verdict as Verdict,
    )
    from jail.tools.ps.listing import JailInfo as JailInfo, running as running
    from jail.tools.verify.report import Check as Check, Report as Report
    from jail.tools.verify.run import verify as verify

# Each name is imported at first use: the fork server and the command line need few of them.
_MODULES = {
    "errors": "AlreadyRunningError CommandError DeniedError JailError NotRunningError "
    "ProfileError SetupError StageError",
    "policy.profile": "Profile",
    "reasons": "Reason",
    "result": "CommandInfo Denial FileInfo Transfer Usage Hint Result Verdict",
    "client.driver": "Cancellation",
    "api.cell": "CellRecord",
    "api.async_jail": "AsyncJail",
    "api.async_pool": "AsyncPool",
    "api.async_process": "AsyncProcess",
    "api.jail": "Jail run",
    "api.pool": "Pool",
    "api.process": "Process",
    "features.stage.api.stages": "Applied Stage stages",
    "features.stage.storage.changes": "Change",
    "features.images.storage.store": "Healthcheck Image",
    "features.images.api.importing": "images import_image",
    "features.images.building.api": "build_image",
    "tools.ps.listing": "JailInfo running",
    "tools.verify.report": "Check Report",
    "tools.verify.run": "verify",
}

if not TYPE_CHECKING:
    __all__ = sorted(" ".join(_MODULES.values()).split())

    def __getattr__(name: str) -> object:
        if name == "agents":
            return __import__("jail.agents", fromlist=["Toolbox"])
        for module, names in _MODULES.items():
            if name in names.split():
                globals()[name] = getattr(__import__(f"jail.{module}", fromlist=[name]), name)
                return globals()[name]
        raise AttributeError(f"module 'jail' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
