"""Tools for agents, served from an open jail. docs/agents.md describes them."""

from jail.agents.async_interpreter import AsyncInterpreter
from jail.agents.execution import CellError, Execution, RichResult
from jail.agents.interpreter import Interpreter
from jail.agents.reply import Reply
from jail.agents.toolbox import Toolbox

__all__ = [
    "AsyncInterpreter",
    "CellError",
    "Execution",
    "Interpreter",
    "Reply",
    "RichResult",
    "Toolbox",
]
