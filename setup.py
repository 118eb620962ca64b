"""Builds the C kernels. They are optional: where the build fails, the package installs and computes in numpy."""

import sysconfig
from glob import glob

from setuptools import Extension, setup

# Free-threaded Python has no stable ABI.
STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")

kernels = Extension(
    "uqff.quant.kernels._native",
    sources=sorted(glob("uqff/quant/kernels/*.c")),
    depends=sorted(glob("uqff/quant/kernels/*.h")),
    # A fused multiply-add rounds once where numpy rounds twice, and would change the bytes.
    extra_compile_args=[
        "-std=gnu11",
        "-O3",
        "-g0",
        "-ffp-contract=off",
        "-fvisibility=hidden",
        "-Wall",
        "-Wextra",
    ],
    define_macros=[("Py_LIMITED_API", "0x030B0000")] if STABLE_ABI else [],
    py_limited_api=STABLE_ABI,
    optional=True,
)

setup(
    ext_modules=[kernels],
    exclude_package_data={"": ["*.c", "*.h"]},
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if STABLE_ABI else {},
)
