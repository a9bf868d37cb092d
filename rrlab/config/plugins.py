"""Import the plug-in functions that settings name."""

import pkgutil
from collections.abc import Callable
from typing import Any

from rrlab.errors import InputError


def import_function(import_path: str) -> Callable[..., Any]:
    """Import the function that `import_path` names as `module:function`.

    Raises:
        InputError: If the import fails or the object is not callable.
    """
    try:
        function = pkgutil.resolve_name(import_path)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"cannot import {import_path!r} ({error}); add its directory to PYTHONPATH") from error
    if not callable(function):
        raise InputError(f"{import_path!r} is not a function; name one as module:function")
    return function
