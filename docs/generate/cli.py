"""Describes each command from its Typer declarations. A group of options that several commands take stands once."""

import inspect
from collections import Counter

import typer.main

from docs.generate.markdown import link, table
from modelgym_cli.cli.app import app
from modelgym_cli.cli.groups import group_of

# Other groups are named after their function: `shape_options` gives "Shape options".
_TITLES = {
    "budget_options": "Accuracy options",
    "edit_options": "Model editing options",
    "gate_options": "Metric options",
    "io_options": "Engine type options",
    "loading_options": "Engine loading options",
    "reading_options": "Column option",
    "target_options": "SDK and GPU options",
}


def parts():
    """Return the list of commands, their sections, and the sections of the options that they share."""
    commands = typer.main.get_command(app).commands
    groups = {name: _groups(command.callback) for name, command in commands.items()}
    uses = Counter(group for taken in groups.values() for group in taken)
    sections, shared_sections = [], {}
    for name, command in commands.items():
        shared = sorted((group for group in groups[name] if uses[group] > 1), key=_title)
        sections.append(_command_section(command, shared))
        for group in shared:
            parameters = [each for each in command.params if each.name in _own_flags(group)]
            shared_sections[_title(group)] = f"### {_title(group)}\n\n{_options_table(parameters)}"
    return {
        "index": table(["Command", "Job"], [[link(name), command.help] for name, command in commands.items()]),
        "commands": "\n\n".join(sections),
        "shared": "\n\n".join(shared_sections[title] for title in sorted(shared_sections)),
    }


def _groups(function):
    """Return the groups of options that a command takes, with the groups inside them."""
    found = set()
    for parameter in inspect.signature(inspect.unwrap(function)).parameters.values():
        if group := group_of(parameter):
            found |= {group.collect, *_groups(group.collect)}
    return found


def _own_flags(group):
    return {name for name, parameter in inspect.signature(group).parameters.items() if not group_of(parameter)}


def _title(group):
    return _TITLES.get(group.__name__, group.__name__.replace("_", " ").capitalize())


def _command_section(command, shared):
    elsewhere = {name for group in shared for name in _own_flags(group)}
    own = [parameter for parameter in command.params if parameter.name not in elsewhere]
    usage = [_usage(each) for each in own if each.param_type_name == "argument" or each.required]
    return "\n\n".join(
        [
            f"### {command.name}",
            f"`{' '.join(['mgym', command.name, *usage, '[OPTIONS]'])}`",
            _options_table(own),
            f"It also takes: {', '.join(link(_title(group)) for group in shared)}.",
        ]
    )


def _usage(parameter):
    spelling = _spelling(parameter)
    return spelling if parameter.required or spelling.startswith("[") else f"[{spelling}]"


def _spelling(parameter):
    if parameter.param_type_name == "argument":
        return parameter.metavar or parameter.name.upper()
    names = " / ".join([", ".join(parameter.opts), *parameter.secondary_opts])
    return names if parameter.is_flag else f"{names} {parameter.metavar}"


def _options_table(parameters):
    return table(["Option", "Meaning"], [[f"`{_spelling(each)}`", each.help] for each in parameters])
