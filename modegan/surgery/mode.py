"""The torch function mode that is active while a fused model runs, and the hooks that open it."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from modegan.ops.tracing import is_exporting
from modegan.surgery import compiled, eager
from modegan.surgery.callers import PADDINGS
from modegan.surgery.internals import available, innermost_mode
from modegan.surgery.pairs import RULES

# After one of these calls, a tensor or its gradient can change while its version counter does not.
_UNTRACKED = {
    *(Tensor.data.__get__, Tensor.data.__set__, Tensor.grad_fn.__get__),  # type: ignore[attr-defined,union-attr]
    *(Tensor.numpy, Tensor.__array__, Tensor.__dlpack__),
    *(Tensor.data_ptr, Tensor.storage, Tensor.untyped_storage),
}


def _checkpoint() -> object:
    """Identifies the innermost checkpoint by its saved-tensor hooks."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def _transformed(x: Any) -> bool:
    """Whether `torch.func` wraps x. It then has no working version counter, and no kernels."""
    return isinstance(x, Tensor) and torch.func.debug_unwrap(x) is not x


class Fusion(TorchFunctionMode):
    """Sends the calls that have a rule to `eager` or `compiled`.

    A checkpointed function runs again in the backward pass, with no mode, and must save the same
    tensors. So a mode does nothing inside a later checkpoint, where blocks open their own.
    """

    def __init__(self, owner: "Hooks", records: WeakIdKeyDictionary | None) -> None:
        self.owner, self.records = owner, records
        self.checkpoint = None if records is None else _checkpoint()

    def is_active(self) -> bool:
        if torch.compiler.is_dynamo_compiling():
            return True
        return self.records is not None and self.checkpoint == _checkpoint()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        takes = func in RULES and args and self._takes(func, args[0])
        if torch.compiler.is_dynamo_compiling():
            if takes:
                return compiled.call(func, *args, **kwargs)
            if func in compiled.CASTS:
                return compiled.cast(func, *args, **kwargs)
        elif takes and self.is_active() and not _transformed(args[0]):
            return eager.call(self.records, func, *args, **kwargs)
        elif self.records and func in _UNTRACKED:
            self.records.clear()
        return func(*args, **kwargs)

    def _takes(self, func: Any, x: Any) -> bool:
        if type(x) is not Tensor:
            return isinstance(x, eager.Record)
        if func is F.conv2d and not (self.owner.plain_convs or self.is_upsampled(x)):
            return False
        if func is F.leaky_relu and not self.owner.pixel_norms:
            return False
        return x.is_floating_point() and x.layout == torch.strided and (x.is_cpu or x.is_cuda)

    def is_upsampled(self, x: Any) -> bool:
        if torch.compiler.is_dynamo_compiling():
            return compiled.recall(F.conv2d, x).scale > 1
        return eager.recall(self.records, F.conv2d, x).origin.scale > 1


def current() -> Fusion | None:
    mode = innermost_mode()
    return mode if isinstance(mode, Fusion) and mode.is_active() else None


@cache
def _prepare_compiler() -> bool:
    """Registers the mode with Dynamo, and returns whether this PyTorch can run it."""
    if not available():
        return False
    torch.compiler.allow_in_graph([compiled.mark, compiled.choose])
    # Dynamo inlines the mode. It must not also compile it for each call at a graph break.
    frames: Any = torch._dynamo.eval_frame
    skip = frames.FrameExecStrategy(frames.FrameAction.SKIP, frames.FrameAction.SKIP)
    frames.set_code_exec_strategy(Fusion.__torch_function__.__code__, skip)
    return True


class Hooks:
    """All that `fuse` adds to a module. Pickles name this class and its methods."""

    def __init__(self, module: nn.Module, block: bool) -> None:
        self.enabled = _prepare_compiler()
        self.plain_convs = self.pixel_norms = False
        # Dynamo can only leave a mode open if it existed before tracing began.
        self.traced = Fusion(self, None)
        # Unpickling a handle keeps later hooks from taking its id.
        if block:
            self.handles = [
                module.register_forward_pre_hook(self.enter),
                module.register_forward_hook(self.leave, always_call=True),
            ]
        else:
            self.handles = [module.register_forward_hook(self.show_padding, prepend=True)]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, enabled=_prepare_compiler())

    def enter(self, module: nn.Module, args: Any) -> None:
        if not self.enabled:
            return
        # An exported graph keeps the model's own calls, so that it runs without modegan.
        if current() or is_exporting() or torch.jit.is_tracing():  # type: ignore[attr-defined]
            return
        if not torch.compiler.is_dynamo_compiling():
            Fusion(self, WeakIdKeyDictionary()).__enter__()
            return
        # Dynamo refuses side effects inside a checkpoint. This one ends with the module's call.
        allow = torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer
        allow(lambda: self.traced.__enter__())

    def leave(self, module: nn.Module, args: Any, output: Any) -> None:
        mode = innermost_mode()
        if isinstance(mode, Fusion) and mode.owner is self:
            mode.__exit__(None, None, None)

    def show_padding(self, layer: Any, args: Any, output: Tensor) -> Tensor:
        """Dynamo hides a layer's `F.pad` from the mode, so this repeats the layer through it."""
        mode = current() if torch.compiler.is_dynamo_compiling() else None
        if not (mode and args and mode.is_upsampled(args[0])):
            return output
        if type(layer) in PADDINGS:
            return compiled.call(F.pad, args[0], layer.padding, PADDINGS[type(layer)])
        if type(layer) is not nn.Conv2d or layer.padding_mode == "zeros":
            return output
        rows, columns = (size // 2 for size in layer.kernel_size)
        odd = layer.kernel_size == (2 * rows + 1, 2 * columns + 1)
        if not (odd and layer.dilation == (1, 1) and layer.padding in ((rows, columns), "same")):
            return output
        x = compiled.call(F.pad, args[0], (columns, columns, rows, rows), layer.padding_mode)
        return F.conv2d(x, layer.weight, layer.bias, layer.stride, groups=layer.groups)
