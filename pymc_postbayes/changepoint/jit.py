"""How the recursion is compiled.

Numba's cache notices an edit only to the file of a `compiled` function. After editing what one
calls, delete this package's __pycache__.
"""

from typing import Any

from numba import njit
from numba.extending import register_jitable

OPTIONS: Any = {"error_model": "numpy", "fastmath": {"contract"}}
compiled = njit(cache=True, nogil=True, **OPTIONS)
inlined = register_jitable(forceinline=True, **OPTIONS)
