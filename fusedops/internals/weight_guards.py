"""Before torch 2.13, Dynamo checks a weight only when its module is given another one.

So it runs the old graph after `model.half()` or `requires_grad_()`, which change each weight in place.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from operator import attrgetter, itemgetter
from typing import Any

import torch

from fusedops.internals.tracing import dynamo_config

IS_NEEDED = torch.__version__ < "2.13"

# Dynamo's settings under which it checks them all.
THOROUGH_GUARDS = {"skip_tensor_guards_with_matching_dict_tags": False, "use_recursive_dict_tags_for_guards": False}

MESSAGE = (
    "fusedops: a weight's dtype or requires_grad has changed since this model was compiled, which torch before 2.13 "
    "does not notice. Call torch.compiler.reset() after such a change, or use fusedops.optimize"
)


def refusing_changed_weights(compiled: Callable[..., Any], inputs: Sequence[Any]) -> Callable[..., Any]:
    """A backend cannot choose Dynamo's settings, so this raises where they would have recompiled."""
    weights = [i for i, x in enumerate(inputs) if isinstance(x, torch.nn.Parameter)]
    if not (IS_NEEDED and weights and dynamo_config.skip_tensor_guards_with_matching_dict_tags):
        return compiled
    frozen = [i for i in weights if torch.is_grad_enabled() and not inputs[i].requires_grad]
    weights_in, dtype_of = itemgetter(*weights, weights[0]), attrgetter("dtype")  # of one index it would give no tuple
    dtypes = list(map(dtype_of, weights_in(inputs)))

    @wraps(compiled, updated=())  # by one of its attributes torch 2.10 would look through this
    def checked(*args: Any) -> Any:
        if list(map(dtype_of, weights_in(args))) != dtypes or any(args[i].requires_grad for i in frozen):
            raise RuntimeError(MESSAGE)
        return compiled(*args)

    return checked
