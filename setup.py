"""Builds the native library with ninja, against the stable ABI of the torch that is installed."""

import importlib.util
import os
import platform
import shlex
import shutil
import site
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
LIBRARY = Path("modegan", "libmodegan_cpu.so")
FLAGS = "-std=c++20 -O3 -fPIC -fvisibility=hidden -fno-math-errno -ffp-contract=fast -Wall"
STABLE_ABI = "-DTORCH_TARGET_VERSION=0x020a000000000000"  # 2.10

# Oldest first. The linker keeps the first copy of an inline function that it meets, so in this
# order no object ends up calling code built for a newer instruction set than its own.
INSTRUCTION_SETS = {"portable": ""}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["avx2"] = "-mavx2 -mfma -mf16c"
    INSTRUCTION_SETS["avx512"] = "-mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c"


def find_compiler() -> list[str] | None:
    """Returns the command of a GCC-compatible compiler. When CXX is set, only it is tried."""
    if sys.platform == "win32":
        return None
    for name in [os.environ["CXX"]] if os.environ.get("CXX") else ["c++", "g++", "clang++"]:
        command = shlex.split(name)
        if shutil.which(command[0]):
            return command
    return None


def find_torch() -> Path | None:
    """Returns torch's folder. Build isolation hides it from `import`, but leaves it readable."""
    spec = importlib.util.find_spec("torch")
    folders = [Path(spec.origin).parent] if spec and spec.origin else []
    sites = [sysconfig.get_path("platlib"), *site.getsitepackages(), site.getusersitepackages()]
    folders += [Path(folder, "torch") for folder in sites]
    return next((f for f in folders if (f / "include/torch/csrc/stable/device.h").exists()), None)


def ninja_file(compiler: list[str], torch: Path) -> str:
    """Host code is compiled once, and each kernel once for each instruction set."""

    def command(*words: object) -> str:
        return shlex.join(map(str, words)).replace("$", "$$")

    def escape(path: Path) -> str:
        return str(path).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")

    include = command("-I", ROOT / "csrc", "-isystem", torch / "include")
    lines = [
        f"cxx = {command(*compiler, *shlex.split(os.environ.get('CXXFLAGS', '')))}",
        "rule compile",
        f"  command = $cxx {FLAGS} {include} $flags -MMD -MF $out.d -c $in -o $out",
        "  depfile = $out.d",
        "  deps = gcc",
        "rule link",
        f"  command = $cxx -shared $in {command('-L', torch / 'lib')} -ltorch_cpu -o $out",
    ]
    host = [*sorted(ROOT.glob("csrc/*.cpp")), ROOT / "csrc/cpu/runtime.cpp"]
    kernels = sorted(set(ROOT.glob("csrc/cpu/*.cpp")) - set(host))
    jobs = {f"host/{source.stem}.o": (source, STABLE_ABI) for source in host}
    for isa, flags in INSTRUCTION_SETS.items():
        jobs |= {f"{isa}/{s.stem}.o": (s, f"-DMODEGAN_ISA={isa} {flags}") for s in kernels}
    for target, (source, flags) in jobs.items():
        lines += [f"build {target}: compile {escape(source)}", f"  flags = {flags}"]
    lines.append(f"build {LIBRARY.name}: link {' '.join(jobs)}")
    return "\n".join(lines) + "\n"


class NinjaBuild(build_ext):
    def run(self) -> None:
        # The checkout gets a copy too: Python started there imports it, not the installed package.
        targets = [Path(self.build_lib) / LIBRARY, ROOT / LIBRARY]
        for target in targets:
            target.unlink(missing_ok=True)
        compiler, torch = find_compiler(), find_torch()
        if compiler is None:
            self.warn("no C++ compiler found: modegan will run its plain PyTorch reference")
            return
        if torch is None:
            raise SystemExit("modegan is built against torch's headers: install torch>=2.11 first")
        folder = Path(self.build_temp)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "build.ninja").write_text(ninja_file(compiler, torch), encoding="utf-8")
        subprocess.run(["ninja", "-C", folder], check=True)
        for target in targets:
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(folder / LIBRARY.name, target)


setup(
    ext_modules=[Extension("modegan.libmodegan_cpu", sources=[])],  # Makes the wheel a binary one.
    cmdclass={"build_ext": NinjaBuild},
    setup_requires=["torch>=2.11"] if find_compiler() and not find_torch() else [],
)
