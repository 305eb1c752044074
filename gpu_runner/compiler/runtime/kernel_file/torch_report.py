"""Words the conditions of a guard that are PyTorch's own. Everything below the imports is copied into kernel.py."""

import ast
from typing import Any

import torch

from gpu_runner.compiler.runtime.checks import _is
from gpu_runner.compiler.runtime.kernel_file.report import _GuardReport


class _TorchGuardReport(_GuardReport):
    device = "cpu"

    @classmethod
    def obstacle(cls) -> str:
        """Says why `_is_plain_call()` is false. Under a tracer, running the guard again would constrain its sizes."""
        if torch.is_autocast_enabled(cls.device):
            return f"autocast to {torch.get_autocast_dtype(cls.device)} is on, and the kernel was made without it"
        modes = [type(mode).__name__ for mode in torch.overrides._get_current_function_mode_stack()]
        keys = torch._C._TorchDispatchModeKey
        causes = {
            "torch.jit.trace": torch._C._is_tracing(),
            "vmap or another torch.func transform": torch._C._are_functorch_transforms_active(),
            "forward-mode AD": torch.autograd.forward_ad._current_level >= 0,
            "torch.export": torch.compiler.is_exporting(),
            "make_fx": torch._C._get_dispatch_mode(keys.PROXY),
            "FakeTensorMode": torch._C._get_dispatch_mode(keys.FAKE),
            **{f"the function mode {mode}": mode != "DeviceContext" for mode in modes},
        }
        cause = next((name for name, is_on in causes.items() if is_on), "a tracer")
        return f"this call runs under {cause}, which cannot see into a kernel"

    def check_tensor(self, fits: Any, given: Any, dtype: Any, shape: Any, strides: Any = None) -> None:
        if getattr(self.value(given), "is_nested", False):
            self.differences.append((20, f"{self.path(given)} is a nested tensor, expected a plain one"))
        else:
            super().check_tensor(fits, given, dtype, shape, strides)

    def unfit(self, path: str, tensor: Any, strides: Any) -> str:
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            return f"{path} is a {type(tensor).__name__}, expected a plain torch.Tensor"
        if tensor.device.type != self.device:
            return f"{path} is on {tensor.device}, expected {self.device}"
        if (index := tensor.get_device()) >= 0 and index != (current := getattr(torch, self.device).current_device()):
            return f"{path} is on {tensor.device}, expected the current device, {self.device}:{current}"
        if tensor.layout is not torch.strided:
            return f"{path} has layout {tensor.layout}, expected torch.strided"
        if not (tensor.is_contiguous() if strides is None else tensor.stride() == strides):
            return f"{path} has strides {tensor.stride()}, expected {strides or 'a contiguous tensor'}"
        if tensor.is_neg():
            return f"{path} is negated lazily (try .resolve_neg())"
        advice = "try torch.no_grad(), or --backward"
        return f"this call needs gradients, for {path}, and the kernel is forward only ({advice})"

    def failure(self, called: str, node: Any) -> str:
        asked = [n.value for n in ast.walk(node) if isinstance(n, ast.Attribute) and n.attr == "requires_grad"]
        if thawed := [self.path(each) for each in asked if self.value(each).requires_grad]:
            return f"this call needs the gradient of {thawed[0]}, which was frozen when the kernel was made"
        if called == "_is_layer":
            return self.other_layer(node)
        if called == "_has_no_backward_hooks":
            hooked = (each for each in node.args if (v := self.value(each))._backward_hooks or v._backward_pre_hooks)
            return f"{next(map(self.path, hooked), 'every module')} has a backward hook, expected none"
        if called == "_are_apart":
            updated, others = (each.elts for each in node.args)
            memory = {self.path(each): self.value(each).untyped_storage().data_ptr() for each in (*updated, *others)}
            pairs = [(a, b) for a in map(self.path, updated) for b in memory if a != b and memory[a] == memory[b]]
            return "{} is updated in place and shares its memory with {}, expected separate tensors".format(*pairs[0])
        return super().failure(called, node)

    def other_layer(self, node: Any) -> str:
        (layer, kind, forward), path = map(self.value, node.args), self.path(node.args[0])
        everywhere, options = torch.nn.modules.module, {each.arg: self.value(each.value) for each in node.keywords}
        if not _is(type(layer), kind):
            return f"{path} is a {type(layer).__name__}, expected a {kind.rpartition('.')[2]}"
        if not _is(type(layer).forward, forward) or "forward" in vars(layer):
            return f"the code of {path}.forward is not what the kernel was made from"
        if everywhere._global_forward_pre_hooks or everywhere._global_forward_hooks:
            return "a forward hook is registered for every module, expected none"
        hooks = (*layer._forward_pre_hooks.values(), *layer._forward_hooks.values())
        found, expected = [getattr(hook, "__name__", type(hook).__name__) for hook in hooks], options.get("hooks", ())
        if found or expected:
            return f"{path} has the forward hooks {found}, expected {list(expected) or 'none'}"
        return f"{path} has another __call__ than the kernel was made for"
