"""Runs formed from code in the forms that Inductor writes, on any release and device, against that code itself."""

import contextlib
import math
import textwrap
from functools import partial

import pytest
import torch
from torch._inductor.select_algorithm import extern_kernels
from torch.utils.flop_counter import FlopCounterMode

from fusedops.ops.call import DECLARED
from fusedops.ops.library import native
from fusedops.ops.run import Run
from fusedops.patterns.inductor.runs import form_runs
from tests.ops.samples import NAMES, op, sample_of

guards = torch._C._dynamo.guards
NORM = "torch.ops.fusedops._norm.default"
REST = "None, None, None, 1e-05, True, 0"


def assert_size_stride_grouped(tensors, sizes, strides, source):
    for each in zip(tensors, sizes, strides, strict=True):
        guards.assert_size_stride(*each, source)


GLOBALS = {
    "torch": torch,
    "math": math,
    "guard": contextlib.nullcontext,
    "extern_kernels": extern_kernels,
    "reinterpret_tensor": guards._reinterpret_tensor,
    "empty_strided_cpu": guards._empty_strided_cpu,
    "assert_size_stride": guards.assert_size_stride,
    "assert_alignment": guards.assert_alignment,
    "assert_size_stride_grouped": assert_size_stride_grouped,
    "assert_tensor_metadata": lambda x, sizes, strides, _, source: guards.assert_size_stride(x, sizes, strides, source),
}


def module_of(body, parameters="arg0_1, arg1_1, s0"):
    return f"def call({parameters}):\n{textwrap.indent(textwrap.dedent(body).strip(), '    ')}\n"


def function_of(code):
    exec(code, names := dict(GLOBALS))
    return names["call"]


def python_left(code):
    return "\n".join(line.split("#")[0] for line in code.split("from fusedops")[0].splitlines())


CASES = {
    "views, products and reuse": (
        1,
        f"""
        buf0 = {NORM}(reinterpret_tensor(arg0_1, (s0 - 1, 8), (8, 1), 8), {REST})
        buf1 = empty_strided_cpu((max(1, (-1) + s0), 8), (8, 1), torch.float32)
        extern_kernels.mm(buf0, reinterpret_tensor(arg1_1, (8, 8), (1, 8), 0), out=buf1)
        buf2 = buf0; del buf0  # reuse
        extern_kernels.addmm(reinterpret_tensor(arg1_1, (8, ), (1, ), 8), buf1, arg1_1, alpha=-0.5, beta=2, out=buf2)
        buf3 = reinterpret_tensor(buf1, (1, s0 - 1, 8), (0, 8, 1), 0); del buf1  # reuse
        extern_kernels.bmm(reinterpret_tensor(buf2, (1, s0 - 1, 8), (0, 8, 1), 0), \
reinterpret_tensor(arg1_1, (1, 8, 8), (0, 8, 1), 0), out=buf3)
        return (buf2, buf3, )
        """,
    ),
    "a tuple that is opened after the run": (
        1,
        f"""
        buf0 = {NORM}(arg0_1, {REST})
        buf1 = torch.ops.fusedops._add_norm.default(buf0, arg0_1, None, None, 1e-05, dtype=0, centered=False)
        buf2 = buf1[0]
        buf2.neg_()
        buf3 = buf1[1]
        del buf1
        return (buf2, buf3)
        """,
    ),
    "a kernel between two runs": (
        2,
        f"""
        buf0 = {NORM}(arg0_1, {REST})
        buf1 = {NORM}(buf0, {REST})
        buf1.mul_(buf0)
        buf2 = buf1; del buf1  # reuse
        buf3 = {NORM}(buf2, {REST})
        buf4 = {NORM}(buf0, buf3, None, None, 1e-05, False, 2)
        del buf0, buf2
        return (buf4, )
        """,
    ),
    "a size that a result gives": (
        2,
        f"""
        buf0 = {NORM}(arg0_1, {REST})
        buf1 = {NORM}(buf0, {REST})
        u0 = buf1.size(0)
        buf2 = {NORM}(reinterpret_tensor(buf1, (u0, 4), (8, 1), 0), {REST})
        buf3 = {NORM}(buf2, {REST})
        buf4 = {NORM}(reinterpret_tensor(buf3, (buf3.size(0), 2), (4, 1), 0), {REST})
        return (buf4, )
        """,
    ),
    "a name that is given to another tensor": (
        2,
        f"""
        buf0 = {NORM}(arg0_1, {REST})
        buf1 = {NORM}(buf0, {REST})
        arg0_1 = arg1_1
        buf2 = {NORM}(arg0_1, {REST})
        buf3 = {NORM}(buf2, {REST})
        return (buf1, buf3)
        """,
    ),
    "a block for the device": (
        1,
        f"""
        assert_size_stride(arg0_1, (s0, 8), (8, 1))
        with guard():
            buf0 = {NORM}(arg0_1, {REST})
            assert_tensor_metadata(buf0, (s0, 8), (8, 1), torch.float32, 'norm')
            assert_alignment(buf0, 16, 'norm')
            buf1 = {NORM}(buf0, {REST})
        buf2 = {NORM}(buf1, {REST})
        return (buf2, arg0_1)
        """,
    ),
    "a float that is not a constant": (
        0,
        f"""
        buf0 = {NORM}(arg0_1, None, None, None, 1 / s0, True, 0)
        buf1 = {NORM}(buf0, {REST})
        return (buf1, )
        """,
    ),
    "plain products alone": (
        0,
        f"""
        buf0 = {NORM}(arg0_1, {REST})
        buf0.neg_()
        extern_kernels.mm(buf0, arg1_1, out=arg0_1)
        extern_kernels.mm(arg0_1, arg1_1, out=buf0)
        return (buf0, )
        """,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_run_does_what_its_lines_did(name):
    runs, body = CASES[name]
    code = module_of(body)
    formed = form_runs(code)
    assert formed.count("= FusedopsRun(") == runs
    assert formed.splitlines().index(code.splitlines()[-1]) == len(code.splitlines()) - 1
    x, weight = torch.randn(5, 8), torch.randn(8, 8)
    actual, expected = (function_of(each)(x.clone(), weight, 5) for each in (formed, code))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize(
    "mode", [torch.inference_mode, partial(torch.device, "cpu"), partial(FlopCounterMode, display=False)]
)
def test_a_run_under_a_mode_of_torchs(mode):
    code, inputs = module_of(CASES["views, products and reuse"][1]), (torch.randn(5, 8), torch.randn(8, 8), 5)
    with mode():
        actual = function_of(form_runs(code))(*inputs)
    torch.testing.assert_close(actual, function_of(code)(*inputs), rtol=0, atol=0)


def test_a_check_moves_into_the_run_unless_another_kernel_reads_first():
    body = f"""
        assert_size_stride_grouped((arg0_1, arg1_1), ((s0, 8), (8, )), ((8, 1), (1, )), 'input')
        arg1_1.sum()
        buf0 = {NORM}(arg0_1, None, arg1_1, None, 1e-05, True, 0)
        buf1 = {NORM}(buf0, {REST})
        """
    formed = form_runs(module_of(body))
    assert "assert_size_stride(arg1_1" in python_left(formed) and "assert_size_stride(arg0_1" not in python_left(formed)
    with pytest.raises(RuntimeError, match=r"input: .* strides \[1, 5\], but was compiled as \[5, 8\] and \[8, 1\]"):
        function_of(formed)(torch.randn(8, 5).T, torch.randn(8), 5)


@pytest.mark.parametrize("name", [name for name in NAMES if native.Run.has_op(f"fusedops::{name}")])
def test_every_op_joins_a_run_by_its_declaration(device, name):
    def results_of(edit):
        torch.manual_seed(0)
        sample = sample_of(device, name)
        tensors = {key: x for key, x in sample.items() if torch.is_tensor(x)}
        call = f"torch.ops.{op(name)}({', '.join(f'{k}={k if k in tensors else repr(x)}' for k, x in sample.items())})"
        has_results = bool(op(name)._schema.returns)
        body = f"{'buf0 = ' * has_results}{call}\n{'buf1 = ' * has_results}{call}\nreturn {'buf1' * has_results}"
        code = edit(module_of(body, ", ".join(tensors)))
        return function_of(code)(**tensors), tensors, "torch.ops" in python_left(code)

    *actual, calls_from_python = results_of(form_runs)
    assert not calls_from_python
    exact = {"rtol": 0, "atol": 0} if device == "cpu" else {}  # on a GPU, atomic adds have no order
    torch.testing.assert_close(actual, results_of(lambda code: code)[:2], **exact)


def test_only_ops_written_in_python_stay_outside():
    outside = {kind.op_name for overload, kind in DECLARED.items() if not native.Run.has_op(overload.name())}
    assert outside == {"linear_cross_entropy", "_linear_cross_entropy", "_linear_count_targets"}


def test_a_product_that_the_library_fails_is_named():
    operands = [torch.ones(2, 3), torch.ones(3, 4).half(), torch.empty(2, 4)]
    with pytest.raises(RuntimeError, match=r"a plain product: torch could not multiply \[2, 3\] by \[3, 4\]"):
        Run([("aten::mm", [0, 1, 2], [], [])], 3, 3, [2])(operands, [])


def test_a_malformed_run_is_refused():
    with pytest.raises(ValueError, match="a run cannot call aten::add"):
        Run([("aten::add", [0, 0], [1], [])], 1, 2, [1])
    with pytest.raises(ValueError, match="a run was not given its inputs"):
        Run([], 1, 1, [0])([], [])
    with pytest.raises(IndexError):
        Run([("view", [7, [], [], [0]], [1], [])], 1, 2, [1])([torch.ones(1)], [0])


LINEAR = "torch.ops.fusedops._linear.default"
WEIGHT_WRITERS = {
    "the kernel before the run": "",
    "a step's result": f"weight = {LINEAR}(weight, square, None, 'none')",
    "a product": "extern_kernels.mm(square, square, out=weight)",
    "an op in place": "torch.ops.fusedops.rotary_.default(alias, square, table, table)",
}


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [2, 100])
@pytest.mark.parametrize("writer", WEIGHT_WRITERS)
def test_a_weight_is_not_read_while_it_is_written(rows, writer):
    """The slow product keeps the GPU behind the host, so every launch is queued in time to start early."""
    body = f"""
        buf0 = {LINEAR}(x, weight, None, 'none')
        {WEIGHT_WRITERS[writer]}
        buf1 = {LINEAR}(x, weight, None, 'none')
        return (buf0, buf1, )
    """
    code = module_of(body, "x, weight, alias, square, table")
    assert "torch.ops" not in python_left(form_runs(code))
    shapes, results = [(rows, 1024), (1024, 1024), (1024, 1024), (1, 512), (8192, 8192)], []
    for function in (function_of(code), function_of(form_runs(code))) * 3:
        torch.manual_seed(0)
        x, weight, square, table, slow = (torch.randn(shape, device="cuda").half() / 8 for shape in shapes)
        slow @ slow
        torch.ops.fusedops.rotary_(weight, square, table, table)
        results.append(function(x, weight, weight.view(1024, 1024), square, table))
    torch.testing.assert_close(results, results[:1] * len(results), atol=0, rtol=0)
