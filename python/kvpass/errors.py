"""The one exception that kvpass raises on purpose."""


class KVPassError(Exception):
    """A refusal. Its message names the cause and, where there is one, the way out."""
