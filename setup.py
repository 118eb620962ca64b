"""Builds the C kernels. Everything else about the package is in pyproject.toml.

The kernels are optional. Where their build fails, the package still installs and computes in numpy.
"""

import sysconfig
from glob import glob

from setuptools import Extension, setup

# With the stable ABI, one build serves Python 3.11 and later. Free-threaded Python has no such ABI.
STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")

kernels = Extension(
    "uqff.quant.kernels._native",
    sources=sorted(glob("uqff/quant/kernels/*.c")),
    depends=sorted(glob("uqff/quant/kernels/*.h")),
    extra_compile_args=[
        "-std=gnu11",
        "-O3",
        "-g0",
        # A fused multiply-add rounds once where numpy rounds twice, and would change the bytes.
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
