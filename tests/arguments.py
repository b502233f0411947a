"""Arguments to watch for: a value that stands out for each known one, and one that does not exist yet."""

from dataclasses import fields

from fusedops.ops.call import Call, Operand

NEW = "tomorrows_argument"
MARK = 0.12345
MARKS = {int: 12345, float: MARK, bool: True, str: "relu"}


def give_new_argument(monkeypatch, kind):
    known = Call.set_arguments
    monkeypatch.setattr(Call, "set_arguments", lambda call: known(call) | ({NEW: 1} if type(call) is kind else {}))


def mark_for(kind, name):
    """None for a tensor."""
    [annotation] = [field.type for field in fields(kind) if field.name == name]
    return (
        None
        if annotation in (Operand, Operand | None)
        else next(MARKS[t] for t in MARKS if annotation in (t, t | None))
    )
