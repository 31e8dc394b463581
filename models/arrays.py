"""Array types. Shapes are written with n rows, F features, D hidden width and C classes."""

from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
# A NumPy array or a torch tensor: code that takes one uses only the array API.
DeviceArray: TypeAlias = Any
