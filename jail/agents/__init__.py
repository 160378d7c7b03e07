"""Tools for agents, served from an open jail. docs/agents.md describes them."""

from jail.agents.reply import Reply
from jail.agents.toolbox import Toolbox

__all__ = ["Reply", "Toolbox"]
