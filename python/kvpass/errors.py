"""The one exception that kvpass raises on purpose."""


class KVPassError(Exception):
    """A refusal. Its message names the cause and, where there is one, the way out."""


def one_line(error: BaseException) -> str:
    """Another library's message, cut down to fit in a refusal."""
    return " ".join(str(error).split())[:300] or type(error).__name__
