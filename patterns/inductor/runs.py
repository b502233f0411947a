"""Hands each run of our ops in Inductor's generated Python to C++, as one call.

    buf1 = torch.ops.fusedops._linear.default(buf0, arg1_1, None, 'gelu')
    del buf0
    buf2 = torch.ops.fusedops._norm.default(reinterpret_tensor(buf1, (s0, 64), (64, 1), 0), ...)
->
    fusedops_tensors = [buf0, arg1_1]; del buf0
    fusedops_tensors = fusedops_run_0(fusedops_tensors, [s0, 64, 1, 0]); buf2 = fusedops_tensors[0]

Inductor has by then chosen the order, the layouts and the buffers, and a run keeps all three. The lines that it
replaces stay as comments, so each keeps its number.
"""

import ast
from collections.abc import Iterator
from itertools import groupby

from fusedops.patterns.inductor.run_builder import RunBuilder
from fusedops.patterns.inductor.statements import Check, Statement, Unknown, read

IMPORT = "from fusedops.ops.run import Run as FusedopsRun"


def form_runs(code: str) -> str:
    if "torch.ops.fusedops." not in code:
        return code
    text, module = Text(code), ast.parse(code)
    end = 0
    for top in module.body:
        before = len(text.definitions)
        for function in top.body if isinstance(top, ast.ClassDef) else [top]:
            if isinstance(function, ast.FunctionDef):
                Function(text, function).form_runs(function.body)
        if len(text.definitions) > before:
            end = top.end_lineno or 0
    return text.rewritten(end) if end else code


class Text:
    """The code, and what is to change in it. Lines count from 1."""

    def __init__(self, code: str) -> None:
        self.lines = code.split("\n")
        self.statements: dict[int, list[Statement]] = {}
        self.calls: dict[int, str] = {}  # each on the last line of its run
        self.definitions: list[str] = []

    def rewritten(self, end: int) -> str:
        """The runs are defined after line `end`."""
        lines = [self._line(number, line) for number, line in enumerate(self.lines, 1)]
        return "\n".join([*lines[:end], "", IMPORT, *self.definitions, *lines[end:]])

    def _line(self, number: int, line: str) -> str:
        statements = self.statements.get(number, [])
        if number not in self.calls and not any(each.is_taken for each in statements):
            return line
        parts = [each.text for each in statements if not each.is_taken]
        parts += [self.calls[number]] if number in self.calls else []
        old = line.lstrip()
        return f"{line.removesuffix(old)}{'; '.join(parts)}{'  ' if parts else ''}# {old}"


class Function:
    def __init__(self, text: Text, function: ast.FunctionDef) -> None:
        self.text = text
        self.checks: dict[str, list[Check]] = {}
        self.last_mention = {name.id: name.lineno for name in sorted(_names(function), key=lambda name: name.lineno)}
        self.run, self.last_line = RunBuilder(self.checks), 0

    def form_runs(self, block: list[ast.stmt]) -> None:
        for number, line in groupby(block, key=lambda node: node.lineno):
            nodes = list(line)
            if statements := _read_line(nodes):
                self._add(number, statements)
                continue
            self._finish_run()
            for node in nodes:
                for part in node.items if isinstance(node, ast.With) else [node]:
                    for name in _names(part):
                        self.checks.pop(name.id, None)
                if isinstance(node, ast.With):  # which sets the device or the stream
                    self.form_runs(node.body)
        self._finish_run()

    def _add(self, number: int, statements: list[Statement]) -> None:
        if not self.run.allows(statements):
            self._finish_run()
        self.text.statements[number], self.last_line = statements, number
        for statement in statements:
            self.run.add(statement)

    def _finish_run(self) -> None:
        if self.run.is_worthwhile():
            name = f"fusedops_run_{len(self.text.definitions)}"
            call, definition = self.run.finish(name, lambda variable: self.last_mention[variable] > self.last_line)
            self.text.calls[self.last_line] = call
            self.text.definitions.append(definition)
        self.run = RunBuilder(self.checks)


def _read_line(nodes: list[ast.stmt]) -> list[Statement]:
    try:
        return [] if nodes[-1].end_lineno != nodes[0].lineno else [each for node in nodes for each in read(node)]
    except Unknown:
        return []


def _names(node: ast.AST) -> Iterator[ast.Name]:
    return (each for each in ast.walk(node) if isinstance(each, ast.Name))
