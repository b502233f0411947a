"""`fusedops.rewrite`: the rewrite for torch.export and AOTInductor."""

import warnings
from typing import Any

from torch.export import ExportedProgram

from fusedops.options import Options


def rewrite(program: ExportedProgram, /, **options: Any) -> ExportedProgram:
    """Rewrites an exported program in place, for inference, and returns it.

    Give it the program as `torch.export.export` made it, before any `run_decompositions`. Of the backend's options it
    takes `disable` and `skip_padding`. A process that loads the result must `import fusedops` first.
    """
    from fusedops import patterns  # it imports Inductor, which takes seconds

    if not isinstance(program, ExportedProgram):
        raise TypeError(f"fusedops.rewrite takes what torch.export.export returns, not a {type(program).__name__}")
    parsed = Options.parse(options)
    if parsed.inductor:
        raise ValueError("fusedops.rewrite generates no code: give Inductor's options to aoti_compile_and_package")
    report = patterns.rewrite_exported(program, parsed)
    if parsed.families and (reason := report.why_nothing_fused()):
        warnings.warn(f"fusedops fused nothing in this program, because {reason}", stacklevel=2)
    elif reason := report.why_padding_stays():
        warnings.warn(f"fusedops computes the padding in this program, because {reason}", stacklevel=2)
    return program
