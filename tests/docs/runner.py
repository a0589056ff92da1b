"""Runs a page's sh and python blocks in order in the current folder, as a reader would."""

import ast
import contextlib
import functools
import io
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import typer
from typer.testing import CliRunner

from modelgym_cli.cli.app import app
from tests.docs.pages import CODE, blocks

SHELL_SYNTAX = re.compile(r"[|&;<>$*`(){}]")


def lines_of(script):
    return [line for line in script.replace("\\\n", " ").splitlines() if line.strip()]


def mgym_commands(script):
    """Return the arguments of each `mgym` command in a script, wherever it stands in its line."""
    commands = []
    for line in lines_of(script):
        if "mgym " not in line:
            continue
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        arguments = None
        for word in lexer:
            if word and set(word) <= set(lexer.punctuation_chars):
                arguments = None
            elif arguments is not None:
                arguments.append(word)
            elif word == "mgym":
                arguments = []
                commands.append(arguments)
    return commands


@functools.cache
def command_group():
    return typer.main.get_command(app)


def parse_command(arguments):
    """Raise a usage error unless the CLI accepts these arguments. The command does not run."""
    group = command_group()
    context = group.context_class(group, info_name="mgym", **group.context_settings)
    # The parser alone reads the root's options, since parsing --install-completion in full would carry it out.
    _, rest, _ = group.make_parser(context).parse_args(list(arguments))
    if rest:
        name, command, rest = group.resolve_command(context, rest)
        with contextlib.suppress(typer.Exit):
            command.make_context(name, rest, parent=context)


class Reader:
    """Follows one page. Files and Python's variables last from block to block, and the shell's variables do not.

    `supply` is called with each word of a command and each string of a Python block before it runs, to make the files
    that a reader would have. `variables` are those that the page's Python takes for granted.
    """

    def __init__(self, supply=lambda name: None, variables=None):
        self.supply = supply
        self.variables = {"__name__": "page", **(variables or {})}

    def follow(self, page):
        """Run the page, and return what each block printed, by its place."""
        printed = {}
        for block in blocks(page):
            if block.file:
                Path(block.file).write_text(block.text, "utf-8")
                self.supply_all(re.findall(r'"([^"\n]+)"', block.text))
            elif block.language in CODE and not block.not_run:
                printed[block.place] = self.run_sh(block) if block.language == "sh" else self.run_python(block)
        return printed

    def supply_all(self, words):
        for before, word in zip([None, *words], words, strict=False):
            if before != "-o":
                # A factory is named FILE:FUNCTION, and a glob may end a file's name.
                self.supply(word.partition(":")[0].rstrip("/*"))

    def run_python(self, block):
        tree = ast.parse(block.text, block.place)
        constants = [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)]
        self.supply_all([value for value in constants if isinstance(value, str)])
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(tree, block.place, "exec"), self.variables)
        return printed.getvalue()

    def run_sh(self, block):
        lines = lines_of(block.text)
        # A compound command or a here-document spans lines, and an assignment is read by later ones.
        if any(re.match(r"(if|for|while|cd|export|set) |\w+=|.*<<", line) for line in lines):
            for arguments in mgym_commands(block.text):
                self.supply_all(arguments)
            return run_bash(block.text, block.place)
        return "".join(self.run_line(line, block.place) for line in lines)

    def run_line(self, line, place):
        words = shlex.split(line, comments=True)
        self.supply_all(words)
        if words[:1] != ["mgym"] or SHELL_SYNTAX.search(" ".join(words)):
            return run_bash(line, place)
        return run_mgym(*words[1:])


def run_mgym(*arguments):
    """Run a command in this process, where PyTorch and TensorRT load once for all the pages."""
    words = [str(argument) for argument in arguments]
    result = CliRunner().invoke(app, words, catch_exceptions=False)
    assert result.exit_code == 0, f"mgym {shlex.join(words)}\n{result.output}"
    return result.output


def run_bash(script, place):
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    command = ["bash", "-euo", "pipefail", "-c", script]
    result = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert result.returncode == 0, f"{place}: {script}\n{result.stdout}{result.stderr}"
    return result.stderr + result.stdout
