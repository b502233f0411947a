"""Tells Inductor how to call each op, as its declaration says."""

from fusedops.internals import inductor
from fusedops.ops.call import DECLARED
from fusedops.ops.traits import Lowering

for _op, _kind in DECLARED.items():
    if _kind.lowering is Lowering.ANY_STRIDES:
        inductor.lower_with_any_strides(_op)
    elif _kind.lowering is Lowering.DENSE_RESULTS:
        inductor.lower_without_result_checks(_op)
    elif _kind.lowering is Lowering.NO_CUDA_GRAPH:
        inductor.lower_without_cuda_graphs(_op, "fusedops' skip_padding gives each batch its own number of rows")
