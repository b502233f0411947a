"""A loss whose logits the graph also returns. It returns their input instead, and only a reader makes them."""

from torch.fx import Node

from fusedops.patterns.capture.retrace import Retraced
from fusedops.patterns.graph.edit import Edit, Editor
from fusedops.patterns.graph.nodes import RESHAPES, arguments, aten, calls, is_written, value
from fusedops.patterns.linear.loss import Head, scale_and_softcap
from fusedops.refusal import expect
from fusedops.report import Deferral


def defer_logits(copy: Retraced) -> list[Deferral]:
    """return cross_entropy(logits := linear(x, weight)), logits  ->  return linear_cross_entropy(x, weight), x"""
    graph, found = copy.aten.graph, []
    output, inputs = graph.output_node(), copy.input_places()

    def defer(edit: Edit, loss: Node) -> None:
        head = Head.before(loss)
        linear, returned = head.way[0], [node for node in head.way if output in node.users]
        expect(head.other_readers() == {output} and len(returned) == 1 and loss.meta["grad_enabled"])
        way = head.way[: head.way.index(returned[0]) + 1]
        x, weight, bias = arguments(linear).values()
        expect(not any(calls(node, aten.slice, aten.log_softmax, *RESHAPES) for node in way))
        expect(weight in inputs and (bias is None or bias in inputs))
        expect(not is_written(*way, *linear.all_input_nodes))
        results = list(output.args[0])  # type: ignore[arg-type]
        places = tuple(place for place, node in enumerate(results) if node is way[-1])
        types = value(linear).dtype, value(way[-1]).dtype
        deferral = Deferral(places, inputs[weight], inputs.get(bias), *types, *scale_and_softcap(way))

        edit.replace({loss: head.fuse(edit)})
        output.replace_input_with(way[-1], x)
        edit.erase([way[-1]])
        found.append(deferral)

    Editor(graph).join((aten.cross_entropy_loss, aten.nll_loss_nd), defer)
    return found
