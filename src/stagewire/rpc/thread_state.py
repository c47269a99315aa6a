"""Keeps one handler's grad, inference and autocast modes from reaching the next.

torch keeps them by thread, and handlers share threads. A handler leaves one on by switching it, or
by suspending a generator or a coroutine inside a `with` block.
"""

import sys
from typing import Any


def reset_thread_state() -> None:
    torch = sys.modules.get("torch")
    if torch is None or not hasattr(torch, "inference_mode"):  # absent, or half imported
        return
    if not torch.is_grad_enabled():
        torch.set_grad_enabled(True)
        if torch.is_inference_mode_enabled():
            # The mode has no setter, only guards that put back what they found. The second finds
            # it off, and has the last word.
            for guard in [_leave_inference(torch), _leave_inference(torch)]:
                guard.__exit__(None, None, None)
    if torch._C._is_any_autocast_enabled():
        _stop_autocast(torch)


def set_thread_state_aside() -> Any:
    """Reset the modes. Returns what `restore_thread_state` needs to bring them back."""
    torch = sys.modules.get("torch")
    if torch is None or not hasattr(torch, "inference_mode"):
        return None
    if torch.is_grad_enabled() and not torch._C._is_any_autocast_enabled():
        return None
    dtypes = {device: torch.get_autocast_dtype(device) for device in _AUTOCAST_DEFAULTS}
    guard = _leave_inference(torch)  # it also records the grad mode, and whether autocast is on
    _stop_autocast(torch)
    return guard, dtypes


def restore_thread_state(state: Any) -> None:
    if state:
        guard, dtypes = state
        guard.__exit__(None, None, None)
        for device, dtype in dtypes.items():
            sys.modules["torch"].set_autocast_dtype(device, dtype)


_AUTOCAST_DEFAULTS = {"cpu": "bfloat16", "cuda": "float16"}


def _leave_inference(torch: Any) -> Any:
    guard = torch._C._InferenceMode(False)
    guard.__enter__()
    return guard


def _stop_autocast(torch: Any) -> None:
    for device, dtype in _AUTOCAST_DEFAULTS.items():
        torch.set_autocast_enabled(device, False)
        torch.set_autocast_dtype(device, getattr(torch, dtype))
    torch.clear_autocast_cache()
