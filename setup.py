"""Builds the native libraries with ninja, against the stable ABI of the torch that is installed."""

import importlib.util
import os
import platform
import re
import runpy
import shlex
import shutil
import site
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
CSRC = ROOT / "csrc"
CPU, CUDA = "libmodegan_cpu.so", "libmodegan_cuda.so"
FLAGS = "-std=c++20 -O3 -fPIC -fvisibility=hidden -fno-math-errno -ffp-contract=fast -Wall"
NVCC_FLAGS = "-std=c++20 -O3 --expt-relaxed-constexpr -Xcompiler -fPIC,-fvisibility=hidden"
STABLE_ABI = "-DTORCH_TARGET_VERSION=0x020a000000000000"  # 2.10

# Oldest first. The linker keeps the first copy of an inline function that it meets, so in this
# order no object ends up calling code built for a newer instruction set than its own.
INSTRUCTION_SETS = {"portable": ""}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["avx2"] = "-mavx2 -mfma -mf16c"
    INSTRUCTION_SETS["avx512"] = "-mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c"

ARCH_NAMES = {
    "Volta": "7.0",
    "Turing": "7.5",
    "Ampere": "8.0",
    "Ada": "8.9",
    "Hopper": "9.0",
    "Blackwell": "10.0 12.0",
}
# Machine code for each family, because PTX needs a driver as new as the toolkit.
DEFAULT_ARCHS = {"75": "7.5", "80": "8.0", "90": "9.0+PTX", "100": "10.0", "120": "12.0"}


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
    if "UV" in os.environ:  # uv builds in its own environment. The active one is next on PATH.
        roots = [Path(entry).parent for entry in os.get_exec_path()[1:]]
        active = [root for root in roots if (root / "pyvenv.cfg").exists()][:1]
        sites += [str(s) for root in active for s in root.glob("lib/python3*/site-packages")]
    folders += [Path(folder, "torch") for folder in sites]
    return next(filter(is_recent_torch, folders), None)


def is_recent_torch(folder: Path) -> bool:
    """An older one is about to be replaced, perhaps by one for another CUDA."""
    if not (folder / "include").is_dir():
        return False
    version = runpy.run_path(str(folder / "version.py"))["__version__"]
    return tuple(map(int, re.findall(r"\d+", version)[:2])) >= (2, 11)


def find_nvcc(torch: Path) -> str | None:
    """Returns an nvcc of torch's major CUDA version. When CUDA_HOME is set, only it is tried."""
    wanted, home = (
        runpy.run_path(str(torch / "version.py")).get("cuda"),
        os.environ.get("CUDA_HOME"),
    )
    places = [f"{home}/bin/nvcc"] if home else ["nvcc", "/usr/local/cuda/bin/nvcc"]
    for nvcc in filter(None, map(shutil.which, places if wanted else [])):
        if f"release {wanted.split('.')[0]}." in subprocess.check_output(
            [nvcc, "--version"], text=True
        ):
            return nvcc
        print(f"{nvcc} does not match torch's CUDA {wanted}, and is not used", file=sys.stderr)
    return None


def cuda_targets(nvcc: str) -> tuple[list[str], list[str]]:
    """Returns the architectures to compile for, and those whose PTX to embed, as in "80"."""
    words = re.findall(r"[^;,\s]+", os.environ.get("TORCH_CUDA_ARCH_LIST", ""))
    if not words:
        known = subprocess.check_output([nvcc, "--list-gpu-code"], text=True).split()
        words = [word for arch, word in DEFAULT_ARCHS.items() if f"sm_{arch}" in known]
    archs, ptx = set(), set()
    for word in words:
        name = word.removesuffix("+PTX")
        for version in ARCH_NAMES.get(name, name).split(" "):
            # The kernels use nothing that a suffix such as the "a" of 9.0a adds.
            if not (number := re.fullmatch(r"(\d+)\.(\d)[af]?", version)):
                raise SystemExit(
                    f"TORCH_CUDA_ARCH_LIST takes entries like 8.0 or 9.0+PTX, got {word!r}"
                )
            archs.add(number[1] + number[2])
            ptx |= {number[1] + number[2]} if word != name else set()
    # With the oldest one's PTX, the driver can compile for any GPU that is not listed and is newer.
    return sorted(archs, key=int), sorted(ptx | {min(archs, key=int)}, key=int)


def command(*words: object) -> str:
    return shlex.join(map(str, words)).replace("$", "$$")


def ninja_file(compiler: list[str], torch: Path, nvcc: str | None) -> str:
    cxx = f"{command(*compiler)} {FLAGS} {command(*shlex.split(os.environ.get('CXXFLAGS', '')))}"
    include = command("-I", CSRC, "-isystem", torch / "include")
    torch_libraries = f"{command('-L', torch / 'lib')} -ltorch_cpu"
    lines = [
        "rule compile",
        f"  command = $tool {include} -MD -MF $out.d -c $in -o $out",
        "  depfile = $out.d",
        "  deps = gcc",
        "rule link",
        "  command = $tool -shared $in $libraries -o $out",
    ]

    def objects(folder: str, sources: list[Path], tool: str) -> list[str]:
        names = [f"{folder}/{source.relative_to(CSRC)}.o" for source in sources]
        for name, source in zip(names, sources, strict=True):
            escaped = re.sub(r"([$ :])", r"$\1", str(source))
            lines.extend([f"build {name}: compile {escaped}", f"  tool = {tool}"])
        return names

    def link(name: str, inputs: list[str], tool: str, libraries: str) -> None:
        lines.extend(
            [
                f"build {name}: link {' '.join(inputs)}",
                f"  tool = {tool}",
                f"  libraries = {libraries}",
            ]
        )

    # Both libraries get the host code. The CPU one, which is always loaded, also has the schemas.
    cpu_host = [CSRC / "schemas.cpp", CSRC / "cpu/backend.cpp"]
    host = objects("host", sorted(set(CSRC.glob("*.cpp")) - set(cpu_host)), f"{cxx} {STABLE_ABI}")
    cpu = host + objects("host", cpu_host, f"{cxx} {STABLE_ABI}")
    kernels = sorted(set(CSRC.glob("cpu/*.cpp")) - set(cpu_host))
    for isa, flags in INSTRUCTION_SETS.items():
        cpu += objects(isa, kernels, f"{cxx} -DMODEGAN_ISA={isa} {flags}")
    link(CPU, cpu, cxx, torch_libraries)

    if nvcc:
        archs, ptx = cuda_targets(nvcc)
        codes = [(a, f"sm_{a}") for a in archs] + [(a, f"compute_{a}") for a in ptx]
        tool = command(nvcc, *[f"-gencode=arch=compute_{arch},code={code}" for arch, code in codes])
        listed = command(f'-DMODEGAN_ARCHS="{" ".join(f"sm_{a}" for a in archs)}"')
        cuda = objects(
            "host", sorted(CSRC.glob("cuda/*.cpp")), f"{cxx} {STABLE_ABI} -DUSE_CUDA {listed}"
        )
        cuda += objects("device", sorted(CSRC.glob("cuda/*.cu")), f"{tool} {NVCC_FLAGS}")
        toolkit = command(
            "-L", Path(nvcc).parents[1] / "lib"
        )  # nvcc from PyPI does not look there.
        link(CUDA, host + cuda, tool, f"{toolkit} {torch_libraries} -ltorch_cuda")
    return "\n".join(lines) + "\n"


class NinjaBuild(build_ext):
    def run(self) -> None:
        # The checkout gets a copy too: Python started there imports it, not the installed package.
        packages = [Path(self.build_lib) / "modegan", ROOT / "modegan"]
        for package in packages:
            package.mkdir(parents=True, exist_ok=True)
            for name in (CPU, CUDA):
                (package / name).unlink(missing_ok=True)
        compiler, torch = find_compiler(), find_torch()
        if compiler is None:
            self.warn("no C++ compiler found: modegan will run its plain PyTorch reference")
            return
        if torch is None:
            raise SystemExit("modegan is built against torch's headers: install torch>=2.11 first")
        folder, nvcc = Path(self.build_temp), find_nvcc(torch)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "build.ninja").write_text(ninja_file(compiler, torch, nvcc), encoding="utf-8")
        jobs = ["-j", os.environ["MAX_JOBS"]] if os.environ.get("MAX_JOBS") else []
        subprocess.run(["ninja", "-C", folder, *jobs], check=True)
        for package in packages:
            for name in (CPU, CUDA) if nvcc else (CPU,):
                shutil.copy(folder / name, package)


class AnyPythonWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]  # The libraries do not link to Python.


setup(
    ext_modules=[Extension("modegan.libmodegan_cpu", sources=[])],  # Makes the wheel a binary one.
    cmdclass={"build_ext": NinjaBuild, "bdist_wheel": AnyPythonWheel},
    setup_requires=["torch>=2.11"] if find_compiler() and not find_torch() else [],
)
