"""A deep agent whose tools run in a jail. Needs agent-jail[deepagents].

A script stands in for the model, so this runs offline. Pass your own model in its place.
"""

import tempfile

from deepagents import create_deep_agent
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage

import jail
from jail.agents.deepagents import JailBackend


class Scripted(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


def call(name, **arguments):
    return AIMessage("", tool_calls=[{"name": name, "args": arguments, "id": name}])


with tempfile.TemporaryDirectory() as project, jail.Jail("dev", project) as j:
    script = [
        call("write_file", file_path=f"{j.workspace}/answer.py", content="print(6 * 7)"),
        call("execute", command="python3 answer.py"),
        call("write_file", file_path="/outside.txt", content="This is refused."),
        AIMessage("Done."),
    ]
    agent = create_deep_agent(
        Scripted(messages=iter(script)),
        backend=JailBackend(j),
        system_prompt=f"The project is in {j.workspace}.",
    )
    for message in agent.invoke({"messages": "Work out the answer."})["messages"]:
        if message.type == "tool":
            print(f"{message.name}: {message.text}")
