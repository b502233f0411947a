"""Turns consecutive statements into the steps of one run, and writes the Python that calls it."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from fusedops.patterns.inductor.statements import Check, Compute, Delete, Integers, Rename, Statement, Step, Variable

MIN_CALLS = 2  # handing over the tensors costs about as much as one call from Python
# Inputs that outlive the call, so that freeing them early would gain nothing
CALLERS_OWN = re.compile(r"(arg|primals_|_frozen_param)\d")


class Slot:
    """The place of one tensor."""


class RunBuilder:
    def __init__(self, checks: dict[str, list[Check]]) -> None:
        """`checks` are those of tensors that nothing has read since. A run that reads one takes them over."""
        self.checks = checks
        self.steps: list[tuple[str, list[Any], list[Slot]]] = []
        self.inputs: dict[str, Slot] = {}  # variables from before the run
        self.deleted: list[str] = []  # of those
        self.made: dict[str, list[Slot]] = {}  # variables that it assigns, each a tensor or a tuple
        self.sizes: dict[str, int] = {}
        self.taken: list[Statement] = []

    def is_worthwhile(self) -> bool:
        calls = [name for name, _, _ in self.steps if "::" in name]
        return len(calls) >= MIN_CALLS and any(name.startswith("fusedops::") for name in calls)

    def allows(self, statements: Sequence[Statement]) -> bool:
        """A renaming of an outer variable stays in Python, ahead of the run. It must not change what the run reads."""
        return not any(
            isinstance(each, Rename) and (each.target in self.inputs or each.target in self.made) for each in statements
        )

    def add(self, statement: Statement) -> None:
        match statement:
            case Compute(target=target, step=step):
                results = self._add_step(step)
                if target:
                    self.made[target] = results
                    self.checks.pop(target, None)
            case Rename(target=target, source=source, item=item) if source in self.made:
                self.made[target] = self.made[source] if item is None else [self.made[source][item]]
            case Delete(name=name) if name in self.made or name in self.inputs:
                self.made.pop(name, None)
                self.deleted += [name] if name in self.inputs and name not in self.deleted else []
            case Check(name=name, step=check) if name in self.made:
                if check:
                    self._add_step(check)
            case _:
                return self._leave(statement)
        self.taken.append(statement)
        return None

    def finish(self, name: str, is_read_later: Callable[[str], bool]) -> tuple[str, str]:
        """The line that calls the run, and the one that defines it."""
        for statement in self.taken:
            statement.is_taken = True
        results: list[Slot] = []
        line = [f"fusedops_tensors = [{', '.join(self.inputs)}]", *(f"del {each}" for each in self.deleted)]
        line.append(f"fusedops_tensors = {name}(fusedops_tensors, [{', '.join(self.sizes)}])")
        for variable in filter(is_read_later, self.made):
            first = len(results)
            results += self.made[variable]
            line.append(f"{variable} = fusedops_tensors[{first}{f':{len(results)}' * (len(results) > first + 1)}]")
        return "; ".join([*line, "del fusedops_tensors"]), f"{name} = FusedopsRun{self._program(results)}"

    def _leave(self, statement: Statement) -> None:
        match statement:
            case Check(name=name, step=Step()):
                self.checks.setdefault(name, []).append(statement)
            case Rename(target=target, source=source):
                self.checks.pop(target, None)
                self.checks.pop(source, None)

    def _add_step(self, step: Step) -> list[Slot]:
        arguments, results = list(map(self._argument, step.arguments)), [Slot() for _ in range(step.results)]
        self.steps.append((step.name, arguments, results))
        return results

    def _argument(self, value: Any) -> Any:
        match value:
            case Variable(name):
                return self.made[name][0] if name in self.made else self._input(name)
            case Step():
                return self._add_step(value)[0]
            case Integers(texts):
                return [self.sizes.setdefault(text, len(self.sizes)) for text in texts]
        return value

    def _input(self, name: str) -> Slot:
        slot = self.inputs.setdefault(name, Slot())
        for check in self.checks.pop(name, ()):
            assert check.step
            self._add_step(check.step)
            self.taken.append(check)
        return slot

    def _program(self, results: list[Slot]) -> tuple[Any, ...]:
        """The arguments of `Run`. A tensor is freed after its last use, as Inductor's `del` would have done."""
        numbers = {slot: number for number, slot in enumerate(self.inputs.values())}
        last_use: dict[Slot, int] = {}
        for index, (_, arguments, outputs) in enumerate(self.steps):
            for slot in (each for each in (*arguments, *outputs) if isinstance(each, Slot)):
                numbers.setdefault(slot, len(numbers))
                last_use[slot] = index
        kept = {slot for name, slot in self.inputs.items() if name not in self.deleted or CALLERS_OWN.match(name)}
        kept.update(results)

        def numbered(values: Sequence[Any]) -> list[Any]:
            return [numbers[each] if isinstance(each, Slot) else each for each in values]

        frees: list[list[int]] = [[] for _ in self.steps]
        for slot, index in last_use.items():
            frees[index] += [] if slot in kept else [numbers[slot]]
        steps = [
            (name, numbered(arguments), numbered(outputs), freed)
            for (name, arguments, outputs), freed in zip(self.steps, frees, strict=True)
        ]
        return steps, len(self.inputs), len(numbers), numbered(results)
