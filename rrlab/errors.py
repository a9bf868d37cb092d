"""The errors that rrlab raises deliberately. The command line prints them without a traceback."""

from collections.abc import Iterable


class InputError(ValueError):
    """A file, option or server is not what the command needs. The message names the source and the cause."""


class EngineError(InputError):
    """An inference server failed to launch, to answer or to stay up."""


class StorageError(InputError):
    """The operating system refused a read or a write, or an output path is protected."""


class ExecutorError(InputError):
    """A Ray cluster could not be joined, or one of its workers failed."""


def format_names(names: Iterable[object], max_count: int = 20) -> str:
    """Return `names` quoted and comma-separated for a message, truncated after `max_count`."""
    quoted_names = [repr(str(name)) for name in names]
    if not quoted_names:
        return "none"
    text = ", ".join(quoted_names[:max_count])
    if len(quoted_names) > max_count:
        text += f" and {len(quoted_names) - max_count} more"
    return text
