"""What this machine is, what it can do at best, and how much memory a call takes on it."""

import ctypes
import platform
import re
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from timing import race

import modegan


def describe(device: torch.device, dtype: torch.dtype) -> dict[str, object]:
    """With the measured limits: bytes read plus written, and FLOP, in a second."""
    large, other = torch.zeros(2, 2**26)  # Too large for any cache.
    side = 8192 if device.type == "cuda" else 2048
    matrix = torch.randn(side, side, dtype=dtype)
    image = matrix.view(1, 32, side // 32, side).permute(0, 3, 1, 2)
    steps = {
        "copy": lambda: large.copy_(other),
        "product": lambda: matrix @ matrix,
        "convolution": lambda: F.conv2d(image, matrix[:, :, None, None]),
    }
    times = race(steps, device, 0.5)
    return {
        "hardware": torch.cuda.get_device_name() if device.type == "cuda" else _processor(),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "build": str(modegan.build_info()),
        "bandwidth": 2 * large.nbytes / times.pop("copy"),
        "flops": 2 * side**3 / min(times.values()),
    }


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    fields = r"^(?:cpu family|model|model name)\s*: (.*)"
    found = re.findall(fields, info.read_text(), re.MULTILINE) if info.exists() else []
    return "{2}, family {0}, model {1}".format(*found) if len(found) > 2 else platform.processor()


def peak_bytes(run: Callable[[], object], device: torch.device) -> int | None:
    """The most that a call adds to the memory in use, scratch included. A CPU needs Linux."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    if platform.libc_ver()[0] != "glibc":
        return None

    def high_water() -> int:
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = high_water()
    run()
    return high_water() - before
