"""How the package's recursions are compiled by Numba.

Numba's cache notices an edit only to the file of a `kernel`. After editing what one calls, delete
the *.nbi and *.nbc files.
"""

from typing import Any

from numba import njit
from numba.extending import register_jitable

# No flag here assumes finite values: NaN marks a missing entry, and infinite noise a rejected one.
_SHARED: dict[str, Any] = {"error_model": "numpy", "fastmath": {"contract", "nsz"}}
_SHARED |= {"no_cfunc_wrapper": True}
_INNER: dict[str, Any] = _SHARED | {"no_cpython_wrapper": True}
INLINED: Any = _INNER | {"forceinline": True}

kernel = njit(cache=True, nogil=True, **_SHARED)  # called from Python
# These two are plain Python outside a kernel.
routine = register_jitable(forceinline=False, **_INNER)  # called from a kernel
inlined = register_jitable(**INLINED)  # the same, in an inner loop
