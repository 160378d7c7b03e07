"""A Toolbox as an MCP server on stdio. The only module that imports the `mcp` SDK."""

import base64
from typing import Any

from mcp import types
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server

import jail
from jail.agents.reply import Reply
from jail.agents.tool import Tool
from jail.agents.toolbox import Toolbox

_INSTRUCTIONS = (
    "These tools share one sandbox, which lasts as long as this connection. Its policy is set by "
    "the operator, and no tool can change it."
)


def _described(tool: Tool, has_network: bool) -> types.Tool:
    hints = types.ToolAnnotations(
        read_only_hint=tool.read_only, open_world_hint=has_network and not tool.read_only
    )
    return types.Tool(
        name=tool.name, description=tool.description, input_schema=tool.schema(), annotations=hints
    )


def _result(reply: Reply) -> types.CallToolResult:
    content: list[types.ContentBlock] = [types.TextContent(type="text", text=reply.text)]
    for image in reply.images:
        data = base64.b64encode(image).decode()
        content.append(types.ImageContent(type="image", data=data, mime_type="image/png"))
    return types.CallToolResult(content=content, is_error=reply.is_error)


async def serve(toolbox: Toolbox) -> None:
    """Returns when the client closes stdin."""
    has_network = toolbox._jail.profile.has_network
    tools = [_described(tool, has_network) for tool in toolbox._tools.values()]

    async def list_tools(context: Any, params: Any) -> types.ListToolsResult:
        return types.ListToolsResult(tools=tools)

    async def call_tool(context: Any, params: types.CallToolRequestParams) -> types.CallToolResult:
        return _result(await toolbox.areply(params.name, params.arguments))

    server: Server[Any] = Server(
        "jail",
        version=jail.__version__,
        instructions=_INSTRUCTIONS,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )
    async with stdio_server() as (requests, replies):
        await server.run(requests, replies, server.create_initialization_options())
