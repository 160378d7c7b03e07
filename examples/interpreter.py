"""A code interpreter that saves its figure as squares.png. Needs agent-jail[python]."""

import sys
import tempfile
from pathlib import Path

import jail
from jail.agents import Toolbox

# The kernel runs in the jail, so the jail must see the Python that has ipykernel.
python = [sys.prefix, sys.base_prefix]
with tempfile.TemporaryDirectory() as workspace, jail.Jail("dev", workspace, read=python) as opened:
    tools = Toolbox(opened)
    tools.call("run_python", {"code": "squares = [n * n for n in range(10)]"})
    print(tools.call("run_python", {"code": "while True: pass", "timeout": 1}))
    print("Sum:", tools.call("run_python", {"code": "sum(squares)"}))
    plot = "import matplotlib.pyplot as plt; plt.plot(squares)"
    Path("squares.png").write_bytes(tools.reply("run_python", {"code": plot}).images[0])
