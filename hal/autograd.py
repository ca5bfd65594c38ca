"""Making a backward pass through a call raise. No kernel has a backward, and autograd would silently leave it out.

If grad mode is on and an input requires grad, the call's float results and the tensors that it updates get a `grad_fn`
that raises `Unsupported`. That node has an edge to each such input, as `torch.autograd.grad` runs only the nodes on a
path to the tensors that it was asked about.

Caches, states and `out=` buffers outlive a step. If each write kept the history of the one before, as torch's in-place
operations do, a server that forgets `no_grad` would hold the activations of all its steps. So a write replaces a
buffer's history, and keeps only edges to the leaves of the old one.
"""

import sys
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch._C import _any_requires_grad, is_grad_enabled
from torch._C._autograd import CreationMeta, _get_creation_meta
from torch._subclasses.fake_tensor import is_fake
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd.graph import get_gradient_edge

from hal.caches import Cache
from hal.errors import Unsupported
from hal.host_lengths import count_writes
from hal.ops import Operation
from hal.ops.mla_prefill import Layer, product_of
from hal.ops.tensors import field_of, getter, named_tensors

HOLDS_GRAD = "_holds_grad"
"""The attribute of a cache that rows requiring grad were written to. Unlike `_histories`, Dynamo can guard on it."""

with torch.inference_mode(False):
    UNKNOWN = torch.zeros((), device="cpu", requires_grad=True)
    """Stands for inputs that required grad but cannot be reached, such as keys that another compiled graph wrote."""

# By the address of a cache's or state's storage: a scalar with the history of the writes to it. Engines make new views
# of one pool for each call, often in another dtype, and autograd does not connect those.
_histories: dict[int, torch.Tensor] = {}


class Flow(NamedTuple):
    """The tensors of one call, by what it does with them."""

    read: list[torch.Tensor]
    results: list[torch.Tensor]
    updated: list[torch.Tensor]
    stores: list[torch.Tensor]  # the parts of its cache, or its state
    writes_stores: bool


class GradientGuard:
    """Makes a backward pass raise, for calls whose records have the same tensors as `first`."""

    def __init__(self, operation: Operation, first: Any) -> None:
        self._updates = operation.updates(first)
        self._is_needed = bool(self._updates or floats_of(first.result))
        if self._is_needed:
            tensors = named_tensors(first._asdict())
            self._get = getter([name for name, tensor in tensors.items() if tensor.is_floating_point()])
            self._has_cache = hasattr(first, "cache")
            self._other_caches = [cache for cache, _ in getattr(first, "other_caches", ())]
            self._has_layer = isinstance(getattr(first, "kv_b_proj", None), Layer)

    def around(self, function: Callable[[Any], None]) -> Callable[[Any], None]:
        """Wrap a kernel's function."""
        if not self._is_needed:
            return function
        get, has_cache, has_layer = self._get, self._has_cache, self._has_layer
        others = self._other_caches

        def guarded(call: Any) -> None:
            if is_grad_enabled() and (
                _any_requires_grad(*get(call))
                or _histories
                or has_layer
                or (has_cache and HOLDS_GRAD in call.cache.__dict__)
                or (others and any(HOLDS_GRAD in getattr(call, name).__dict__ for name in others))
            ):
                with torch.no_grad():
                    function(call)
                inputs = {name: value for name, value in call._asdict().items() if name not in ("out", "lse", "result")}
                record(call.op, inputs, call.result, self._updates)
            else:
                function(call)

        return guarded


def record(op: str, inputs: Mapping[str, Any], result: Any, updates: Collection[str] = ()) -> None:
    """Put a finished call into the autograd graph, if an input requires grad. `updates` names those that it changed."""
    tensors, cache = named_tensors(inputs), inputs.get("cache")
    caches = {field: value for field, value in inputs.items() if isinstance(value, Cache)}
    stores = {f"{field}.{name}": part for field, own in caches.items() for name, part in own.stored().items()}
    stores |= {name: tensor for name, tensor in tensors.items() if name == "state"}
    updated = [t for name, t in tensors.items() if name in updates or (name in stores and field_of(name) in updates)]
    read = [*tensors.values(), *[UNKNOWN for own in caches.values() if hasattr(own, HOLDS_GRAD)]]
    if isinstance(layer := inputs.get("kv_b_proj"), Layer):
        read += weights_of(layer.function, inputs["q"], layer.shape[1])
    writes_stores = any(field_of(name) in updates for name in stores)
    if connect(op, Flow(read, floats_of(result), updated, list(stores.values()), writes_stores)) and "cache" in updates:
        object.__setattr__(cache, HOLDS_GRAD, True)


def floats_of(result: Any) -> list[torch.Tensor]:
    """Return the float tensors in a call's result, which is None, a tensor or a pair."""
    tensors = [] if result is None else [result] if isinstance(result, torch.Tensor) else result
    return [tensor for tensor in tensors if tensor.is_floating_point()]


def weights_of(layer: Any, q: torch.Tensor, latent_size: int) -> list[torch.Tensor]:
    """Return a module's parameters. Any other callable hides its weights, so its product with one row stands in."""
    if isinstance(layer, torch.nn.Module):
        return list(layer.parameters())
    return [product_of(layer(q.new_zeros(1, latent_size)))]


def connect(op: str, flow: Flow) -> bool:
    """Give what a call wrote a `grad_fn` that raises, if it depends on a tensor that requires grad. Returns whether."""
    storages = {storage._cdata: storage for storage in map(_storage_of, flow.stores)}
    earlier = [_histories[address] for address in storages if address in _histories]
    written = [*flow.results, *flow.updated]
    sources = [tensor for tensor in (*flow.read, *written, *earlier) if tensor.requires_grad]
    if not sources:
        return False
    # What lies in a buffer that this call overwrites has the history of earlier calls, and perhaps of earlier steps.
    reused = {id(_base_of(tensor)) for tensor in (*written, *(earlier if flow.writes_stores else ()))}
    old = _without_calls([tensor for tensor in sources if id(_base_of(tensor)) in reused])
    new = [tensor for tensor in sources if id(_base_of(tensor)) not in reused]
    # Later calls read what this one updates, and take on its history. A cache that is a leaf must not hold itself.
    lasting = [*old, *_without_calls(new)] if flow.updated or flow.writes_stores else []
    lasting = [tensor for tensor in lasting if not (tensor.is_leaf and _storage_of(tensor)._cdata in storages)]
    # Both are made before any mark, which may drop the history of a source.
    of_results, of_updates = (_history(op, tensors, sources[0].device) for tensors in ([*old, *new], lasting))
    for tensor in flow.results:
        _mark(op, tensor, of_results)
    for tensor in flow.updated:
        _mark(op, tensor, of_updates)
    if flow.writes_stores:
        for address, storage in storages.items():
            if address not in _histories:
                weakref.finalize(storage, _histories.pop, address)
            _histories[address] = of_updates
    return True


def can_take_history(tensor: torch.Tensor) -> bool:
    """Return whether torch allows an in-place operation with a gradient on this tensor."""
    return not (_is_leaf(tensor) or _is_restricted(tensor))


def refuse(op: str) -> NoReturn:
    raise Unsupported(
        f"hal computes no gradients, and this backward pass goes through {op}: train with another implementation, or "
        "make the call under torch.no_grad() to treat its result as a constant"
    )


class _Refusal(torch.autograd.Function):
    """Becomes the `grad_fn` of a tensor, whose values it leaves alone."""

    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, op: str, *sources: torch.Tensor) -> torch.Tensor:
        context.mark_dirty(tensor)
        context.hal_op, context.sources = op, [(source.shape, source.dtype, source.device) for source in sources]
        return tensor

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if not is_fake(gradient):
            refuse(context.hal_op)
        # torch.compile traces the backward along with the forward. The error must wait until that graph runs.
        never = torch.ops.hal.refuse_gradient(gradient, context.hal_op)
        return None, None, *(never.to(device, dtype).expand(shape) for shape, dtype, device in context.sources)


def _refusing(op: str, tensor: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
    marked: torch.Tensor = _Refusal.apply(tensor, op, *sources)  # type: ignore[no-untyped-call]
    return marked


def _history(op: str, sources: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
    """Return a scalar whose `grad_fn` has an edge to each source. Its value is never read."""
    scalar = torch.empty((), dtype=torch.float32, device=device)
    return _refusing(op, scalar, *sources or [torch.empty_like(scalar, requires_grad=True)])


def _mark(op: str, tensor: torch.Tensor, history: torch.Tensor) -> None:
    """Replace the history of a tensor that a call wrote to."""
    if is_fake(tensor):
        if can_take_history(tensor):  # a traced graph keeps a new history only if it comes with a write
            tensor.copy_(_refusing(op, tensor.detach().clone(), history))
    elif _is_leaf(tensor):
        _refuse_at_leaf(op, _base_of(tensor))
    elif _is_restricted(tensor):
        # The tensor becomes an ordinary one on the same memory. A history on its base would make torch refuse to use
        # any view that was made along with it.
        count_writes(tensor)
        torch._C._swap_tensor_impl(tensor, _refusing(op, tensor.detach(), history))
    else:
        _refusing(op, _base_of(tensor).detach_(), history)  # views follow their base


def _refuse_at_leaf(op: str, leaf: torch.Tensor) -> None:
    """A leaf cannot take a history, so a hook raises when a gradient reaches it."""
    if not any(isinstance(hook, _LeafHook) for hook in (leaf._backward_hooks or {}).values()):
        leaf.register_hook(_LeafHook(op))


class _LeafHook(NamedTuple):
    op: str

    def __call__(self, gradient: torch.Tensor) -> None:
        refuse(self.op)


def _without_calls(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Return the tensors if no call of ours is in their history, or else the leaves of it that someone still holds."""
    if not tensors or is_fake(tensors[0]):
        return tensors
    nodes = _ancestors(tensors)
    if not any(hasattr(node, "hal_op") for node in nodes):
        return tensors
    # Nobody can ask for the gradient of a leaf that only the graph refers to. Such a leaf has this reference count.
    unheld = get_gradient_edge(torch.empty(0, requires_grad=True)).node
    least = sys.getrefcount(unheld.variable)  # type: ignore[attr-defined]
    return [node.variable for node in nodes if hasattr(node, "variable") and sys.getrefcount(node.variable) > least]


def _ancestors(tensors: Iterable[torch.Tensor]) -> set[Any]:
    pending: list[Any] = [tensor.grad_fn or tensor.view_as(tensor).grad_fn for tensor in tensors]
    nodes = set()
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return nodes


def _base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def _is_leaf(tensor: torch.Tensor) -> bool:
    """Return whether this is a leaf that requires grad, or a view of one."""
    base = _base_of(tensor)
    return base.requires_grad and base.is_leaf


def _is_restricted(tensor: torch.Tensor) -> bool:
    """Return whether this is an inference tensor, or a view from `split` or `unbind`, or made with grad mode off."""
    return tensor.is_inference() or (tensor._is_view() and _get_creation_meta(tensor) != CreationMeta.DEFAULT)


def _storage_of(tensor: torch.Tensor) -> torch.UntypedStorage:
    return (tensor.elem if isinstance(tensor, FunctionalTensor) else tensor).untyped_storage()
