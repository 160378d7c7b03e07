"""An OpenAI Agents SDK agent whose tools run in a jail. Needs agent-jail[openai-agents].

A script stands in for the model, so this runs offline. Pass your own model in its place.
"""

import tempfile

from agents import RunConfig, Runner
from agents.sandbox import Manifest, SandboxAgent, SandboxRunConfig
from agents.sandbox.entries import File
from agents.testing import ScriptedModel, assistant_message, function_call

import jail
from jail.agents.openai_agents import JailSandboxClient

script = [
    [function_call("exec_command", {"cmd": "python3 answer.py"}, call_id="1")],
    [function_call("exec_command", {"cmd": "touch /outside.txt"}, call_id="2")],
    [assistant_message("Done.")],
]
agent = SandboxAgent(
    name="Coder",
    model=ScriptedModel(script),
    default_manifest=Manifest(entries={"answer.py": File(content=b"print(6 * 7)")}),
)

with tempfile.TemporaryDirectory() as project, jail.Jail("dev", project) as j:
    sandbox = SandboxRunConfig(client=JailSandboxClient(j))
    config = RunConfig(sandbox=sandbox, tracing_disabled=True)
    for item in Runner.run_sync(agent, "Work out the answer.", run_config=config).new_items:
        if item.type == "tool_call_output_item":
            print(item.output)
