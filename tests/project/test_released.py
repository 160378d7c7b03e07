"""Code and scripts that were written for a release keep working.

samples/released-VERSION.json describes a release: 0.1.0 is commit b820fb9, and 0.2.0 is 923fc56.
Never edit one. With that release installed, each was made by

    python -P tests/project/test_released.py > tests/samples/released-VERSION.json
"""

import dataclasses
import importlib
import inspect
import json
from pathlib import Path

import click
import pytest

import jail
from jail.cli.commands import commands
from jail.policy.options import Options

SAMPLES = Path(__file__).parent.parent / "samples"
RELEASES = ("0.1.0", "0.2.0")
MODULES = ("jail", "jail.agents")
SLOW_MODULES = ("jail.agents.deepagents", "jail.agents.openai_agents")
PROTOCOLS = {
    *("__enter__", "__exit__", "__aenter__", "__aexit__"),
    *("__bool__", "__call__", "__init__", "__iter__", "__len__"),
}
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")


def describe_function(function):
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        words = f"{parameter.kind.name} {parameter.name}"
        if parameter.default is not parameter.empty:
            words += f" {parameter.default!r}"
        parameters.append(words)
    return {"async": inspect.iscoroutinefunction(function), "parameters": parameters}


def is_public(cls):
    return cls.__name__ in jail.__all__ or cls.__module__.partition(".")[0] != "jail"


def describe_class(name, cls):
    yield name, {"bases": [base.__name__ for base in cls.__mro__[1:] if is_public(base)]}
    own = [base for base in cls.__mro__ if base.__module__.partition(".")[0] == "jail"]
    members = {member for base in own for member in (*vars(base), *inspect.get_annotations(base))}
    if name in ("jail.Process", "jail.AsyncProcess"):  # Only `spawn` can make one.
        members.remove("__init__")
    fields = {f.name for f in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else ()
    for member in sorted(members):
        if member in PROTOCOLS or not member.startswith("_"):
            value = getattr(cls, member, None)
            is_method = inspect.isroutine(value) and not inspect.ismethoddescriptor(value)
            is_method = is_method and member not in fields
            yield f"{name}.{member}", describe_function(value) if is_method else {}


def describe_module(module_name):
    module = importlib.import_module(module_name)
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.isclass(value):
            yield from describe_class(f"{module_name}.{name}", value)
        else:
            yield f"{module_name}.{name}", describe_function(value)


def describe_command(name, command):
    needed = [parameter.name for parameter in command.params if parameter.required]
    arguments = [p.nargs for p in command.params if isinstance(p, click.Argument)]
    yield name, {"required": len(needed), "arguments": arguments}
    for option in command.params:
        if isinstance(option, click.Option):
            facts = {"takes a value": not option.is_flag}
            if option.multiple:
                facts["repeats"] = True
            if isinstance(option.type, click.Choice):
                facts["choices"] = list(option.type.choices)
            yield from ((f"{name} {flag}", facts) for flag in option.opts + option.secondary_opts)
    if isinstance(command, click.Group):
        context = click.Context(command)
        for below in command.list_commands(context):
            yield from describe_command(f"{name} {below}", command.get_command(context, below))


def describe(part):
    if part == "command line":
        return dict(describe_command("jail", commands))
    if part == "keywords":  # What `**options` stands for.
        return {name: {} for name in Options.__annotations__}
    return dict(describe_module(part))


def broken_calls(released, now):
    """Each way in which a call that fitted the released parameters could fail or differ."""
    old, new = ([words.split(" ", 2) for words in each] for each in (released, now))
    by_name = {name: (at, kind, default) for at, (kind, name, *default) in enumerate(new)}
    for at, (kind, name, *default) in enumerate(old):
        if kind in VARIADIC:
            if kind not in [each[0] for each in new]:
                yield f"*{name} is gone"
        elif name not in by_name:
            yield f"{name} is gone"
        else:
            new_at, new_kind, new_default = by_name.pop(name)
            if new_kind not in (kind, "POSITIONAL_OR_KEYWORD"):
                yield f"{name} is now {new_kind}"
            if kind in POSITIONAL and new_at != at:
                yield f"{name} has moved"
            if default and new_default != default:
                yield f"{name} has another default"
    for name, (_, kind, default) in by_name.items():
        if kind not in VARIADIC and not default:
            yield f"{name} is new and required"


def breaks(released, now):
    for fact, old in released.items():
        new = now.get(fact)
        if fact == "parameters" and new is not None:
            yield from broken_calls(old, new)
        elif fact in ("bases", "choices"):  # No choices at all means that any value will do.
            yield from (f"{each} is gone" for each in old if new is not None and each not in new)
        elif fact == "required":
            if new > old:
                yield "it requires more"
        elif fact == "arguments":
            if new[: len(old)] != old and new != [-1]:
                yield "its arguments differ"
        elif new != old:
            yield f"{fact} was {old}, and is {new}"


# Each has its row in docs/upgrading.md.
UPGRADES = [
    ("jail.Profile.__init__", "hide_dotenv has another default"),
    ("jail.Stage.apply", "paths has another default"),
]


@pytest.mark.parametrize(
    "part",
    [
        *MODULES,
        "keywords",
        "command line",
        *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_MODULES),
    ],
)
@pytest.mark.parametrize("release", RELEASES)
def test_every_released_name_is_there_and_compatible(release, part):
    released = json.loads((SAMPLES / f"released-{release}.json").read_text())[part]
    now = describe(part)
    assert released and [name for name in released if name not in now] == []
    broken = [(name, why) for name in released for why in breaks(released[name], now[name])]
    assert [each for each in broken if each not in UPGRADES] == []


def test_the_released_keywords_of_one_command_still_work(ws):
    (ws / "below").mkdir()
    command = ["sh", "-c", 'echo "$(cat) $WORD ${PWD##*/}"']
    more = {"cwd": "below", "env": {"WORD": "two"}, "timeout": 60}
    assert jail.run(command, "dev", input="one", check=True, **more).stdout == b"one two below\n"
    with jail.Jail("dev") as j, jail.Pool("dev", size=1) as pool:
        for run in (j.run, pool.run):
            assert run(command, input="one", check=True, **more).stdout == b"one two below\n"
        with j.spawn(["sh", "-c", 'echo "$WORD ${PWD##*/}"'], **more) as process:
            assert process.stdout.read() == b"two below\n"


@pytest.mark.parametrize(
    ("function", "fits"),
    [
        (lambda a, b=1, d=0, *, c=2, e=0: None, True),
        (lambda a=0, b=1, c=2: None, True),
        (lambda a, b=1: None, False),
        (lambda a, b=0, *, c=2: None, False),
        (lambda a, d=0, b=1, *, c=2: None, False),
        (lambda a, *, b=1, c=2: None, False),
        (lambda a, b=1, *, c=2, d: None, False),
    ],
)
def test_a_changed_signature_is_judged_by_the_calls_that_it_breaks(function, fits):
    released = describe_function(lambda a, b=1, *, c=2: None)
    assert (list(breaks(released, describe_function(function))) == []) == fits


if __name__ == "__main__":
    parts = []
    for part in (*MODULES, *SLOW_MODULES, "keywords", "command line"):
        lines = (f"  {json.dumps(name)}: {json.dumps(x)}" for name, x in describe(part).items())
        parts.append(f'"{part}": {{\n' + ",\n".join(lines) + "\n}")
    print("{" + ",\n".join(parts) + "}")
