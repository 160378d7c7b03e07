"""A Toolbox as an MCP server on stdio. The only module that imports the `mcp` SDK."""

import asyncio
import base64
from typing import Any

from mcp import types
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server

import jail
from jail.agents.mcp_progress import Progress
from jail.agents.reply import Reply
from jail.agents.tool import Tool
from jail.agents.toolbox import Toolbox

_INSTRUCTIONS = (
    "These tools share one sandbox, which {lifetime}. Its policy is set by the operator, and no "
    "tool can change it."
)
_OWN = "lasts as long as this connection"
_NAMED = "outlasts this connection, and which others may be using"


def _described(tool: Tool, has_network: bool) -> types.Tool:
    hints = types.ToolAnnotations(
        read_only_hint=tool.read_only, open_world_hint=has_network and not tool.read_only
    )
    return types.Tool(
        name=tool.name,
        description=tool.description,
        input_schema=tool.schema(),
        output_schema=tool.output_schema,
        annotations=hints,
    )


def _result(reply: Reply) -> types.CallToolResult:
    content: list[types.ContentBlock] = [types.TextContent(type="text", text=reply.text)]
    for image in reply.images:
        data = base64.b64encode(image).decode()
        content.append(types.ImageContent(type="image", data=data, mime_type="image/png"))
    result = types.CallToolResult(content=content, is_error=reply.is_error)
    if reply.data is not None:
        result.structured_content = reply.data
    return result


async def serve(toolbox: Toolbox) -> None:
    """Returns when the client closes stdin."""
    has_network = toolbox._jail.profile.has_network
    tools = [_described(tool, has_network) for tool in toolbox._tools.values()]

    async def list_tools(context: Any, params: Any) -> types.ListToolsResult:
        return types.ListToolsResult(tools=tools)

    async def call_tool(context: Any, params: types.CallToolRequestParams) -> types.CallToolResult:
        progress = Progress()  # The SDK sends nothing to a client that gave no progress token.
        sending = asyncio.create_task(progress.send(context.session.report_progress))
        try:
            reply = await toolbox.areply(params.name, params.arguments, on_output=progress.add)
        finally:
            if not sending.cancel():
                sending.exception()  # The client has gone, which the SDK finds out for itself.
        return _result(reply)

    server: Server[Any] = Server(
        "jail",
        version=jail.__version__,
        instructions=_INSTRUCTIONS.format(lifetime=_NAMED if toolbox._jail.name else _OWN),
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )
    async with stdio_server() as (requests, replies):
        await server.run(requests, replies, server.create_initialization_options())
