"""Chooses between an op's kernel and its reference, and ties the kernel into autograd.

`torch.library.register_autograd` would do for the second job, but it turns forward-mode
derivatives into silent zeros, and its handling of tensor lists costs more than small kernels do.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import repeat
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.jit import is_tracing  # type: ignore[attr-defined]

from modegan.ops import library
from modegan.ops.tensors import check_device

Gradients = Sequence[Tensor | None]

_REGISTRY = torch.library.Library("modegan", "FRAGMENT")
_PLAIN = (Tensor, torch.nn.Parameter)
# Every argument is one of these, a tensor, or a list of tensors.
_OPTIONS = (bool, float, int, type(None), torch.SymBool, torch.SymFloat, torch.SymInt)
_reference_only = False
_devices: dict[torch.device, str | None] = {}  # The kernels that each one lacks.


def _tensors(args: Iterable[Any]) -> list[Tensor]:
    found = []
    for arg in args:
        if type(arg) is list:
            found += arg
        elif type(arg) not in _OPTIONS:
            found.append(arg)
    return found


def _refill(args: Iterable[Any], values: Iterable[Any]) -> list[Any]:
    """Returns args with `values` in the places of its tensors, or of their stand-ins."""
    take = iter(values).__next__
    return [
        arg if type(arg) in _OPTIONS else [take() for _ in arg] if type(arg) is list else take()
        for arg in args
    ]


def _transformed() -> bool:
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


@contextmanager
def reference_only() -> Iterator[None]:
    """Sends every op to its reference, in all threads."""
    global _reference_only
    before, _reference_only = _reference_only, True
    try:
        yield
    finally:
        _reference_only = before


def is_exporting() -> bool:
    return torch.compiler.is_exporting()


def _has_kernels(device: torch.device) -> bool:
    # An exported graph has to run where modegan is not installed.
    if is_exporting():
        return False
    if device not in _devices:
        # ROCm calls its devices "cuda" too.
        possible = device.type == "cpu" or (device.type == "cuda" and bool(torch.version.cuda))
        missing = library.missing_kernels(device) if possible else None
        if missing and missing not in _devices.values():
            warnings.warn(
                f"modegan runs its slower PyTorch reference: it was installed without {missing}, "
                "then reinstall modegan with pip's --force-reinstall --no-deps --no-cache-dir.",
                stacklevel=5,
            )
        _devices[device] = missing if possible else "any"
    return _devices[device] is None


# What torch.compiler.assume_constant_result does, without importing the compiler. Traced instead
# of run, the first could not warn, and in torch 2.11 the second would always be true.
_has_kernels._dynamo_marked_constant = True  # type: ignore[attr-defined]
is_exporting._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _native(tensors: list[Tensor]) -> bool:
    for tensor in tensors:
        if type(tensor) not in _PLAIN:
            return False
    return not (_reference_only or is_tracing() or _transformed()) and _has_kernels(
        tensors[0].device
    )


def pull_back(function: Callable[..., Any], grads: Any, *args: Any) -> list[Tensor | None]:
    """Backpropagates through function(*args) in plain PyTorch, differentiably.

    `grads` belongs to the function's leading outputs. Each tensor in args gets one result.
    """
    tensors, grads = _tensors(args), _tensors([grads])

    def leading_outputs(*floats: Tensor) -> list[Tensor]:
        take = iter(floats).__next__
        result = function(*_refill(args, [take() if t.is_floating_point() else t for t in tensors]))
        return _tensors(result if isinstance(result, tuple) else [result])[: len(grads)]

    floats = [t for t in tensors if t.is_floating_point()]
    if _transformed():
        results = iter(torch.func.vjp(leading_outputs, *floats)[1](grads))
    else:  # torch.func refuses saved-tensor hooks, and in torch 2.11 it breaks compiled graphs.
        higher = torch.is_grad_enabled()
        with torch.enable_grad():
            # Through an alias, a tensor that is passed twice gets each gradient apart.
            floats = [
                t.view_as(t) if t.requires_grad else t.detach().requires_grad_() for t in floats
            ]
            live = [
                (y, g)
                for y, g in zip(leading_outputs(*floats), grads, strict=True)
                if y.requires_grad
            ]
        outputs, grads = zip(*live, strict=True)
        results = iter(
            torch.autograd.grad(outputs, floats, grads, create_graph=higher, materialize_grads=True)
        )
    return [next(results) if t.is_floating_point() else None for t in tensors]


def _shapes(fake: Callable[..., Any], *args: Any) -> Any:
    """One meta tensor brings a call here, whose result must not pass for a computed one."""
    first, *others = _tensors(args)
    for tensor in others:
        check_device("an argument", tensor, "the first", first)
    return fake(*args)


class Op:
    """The operator `torch.ops.modegan.<name>`.

    Args:
        reference: Computes the same as the kernel, in plain PyTorch, from the same arguments.
        fake: Returns empty tensors of the kernel's shapes, dtypes and strides.
        gradient: Called as gradient(needs, *output_grads, *args), with a flag for each tensor in
            args, and returns a gradient for each. By default the reference is differentiated.
        extra_output: The second output is only for the backward kernel, so the reference may leave
            it empty. It has no gradient, and `gradient` gets the output itself in that place.
    """

    def __init__(
        self,
        name: str,
        reference: Callable[..., Any],
        fake: Callable[..., Any],
        gradient: Callable[..., Gradients] | None = None,
        extra_output: bool = False,
    ) -> None:
        self.reference, self.gradient, self.extra_output = reference, gradient, extra_output
        if library.LOADED:
            self.kernel = getattr(torch.ops.modegan, name).default
            self.returns_list = str(self.kernel._schema).endswith("[]")
            torch.library.register_fake(self.kernel, partial(_shapes, fake), lib=_REGISTRY)
            _REGISTRY.impl(name, self.differentiable, "Autograd")

    def __call__(self, *args: Any) -> Any:
        """Runs the kernel where it applies, and the reference everywhere else."""
        tensors = _tensors(args)
        if not _native(tensors):
            return self.reference(*args)
        if torch.compiler.is_compiling():
            return self.kernel(*args)
        return self._record(args, tensors)  # Where the dispatcher would arrive, sooner.

    def differentiable(self, *args: Any) -> Any:
        """Runs the kernel under autograd. Derivatives call their ops through this."""
        tensors = _tensors(args)
        if _transformed() or any(map(torch._C._functorch.is_legacy_batchedtensor, tensors)):
            return self.reference(*args)
        return self._record(args, tensors)

    def _record(self, args: tuple[Any, ...], tensors: list[Tensor]) -> Any:
        if not (torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors)):
            return self.run(args)
        result = _apply(self, args, *tensors)
        return list(result) if self.returns_list else result

    def run(self, args: tuple[Any, ...]) -> Any:
        # Autocast has had its say, and must not change the PyTorch calls inside a kernel.
        with torch._C._AutoDispatchBelowAutograd(), torch._C._DisableAutocast():
            return self.kernel(*args)


class _Derivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: Op, args: tuple[Any, ...], *tensors: Tensor) -> Any:
        result = op.run(args)
        # Tensors are held by autograd alone, so that it can free, offload or recompute them.
        ctx.op, ctx.args = op, _refill(args, repeat(...))
        if op.extra_output:
            ctx.mark_non_differentiable(result[1])
            tensors += (result[1],)
        ctx.save_for_backward(*tensors)
        return tuple(result) if op.returns_list else result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        op, saved = ctx.op, ctx.saved_tensors
        args = _refill(ctx.args, saved)
        if op.gradient is None:
            return None, None, *pull_back(op.reference, list(grads), *args)
        if op.extra_output:
            grads = grads[0], saved[-1]
        needs = ctx.needs_input_grad[2:]
        if torch.is_grad_enabled():  # A penalty asks for the input's gradient, not the weights'.
            needs = tuple(_is_asked_for(node) for node, _ in ctx.next_functions)
        return None, None, *op.gradient(needs, *grads, *args)


def _is_asked_for(node: Any) -> bool:
    try:
        return node is not None and torch._C._will_engine_execute_node(node)
    except RuntimeError:  # Raised for a leaf whose gradient autograd.grad is to return.
        return True


# Function.apply first prepares for torch.func, whose calls never get here.
_apply = super(torch.autograd.Function, _Derivative).apply
