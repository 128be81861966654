"""For fuzzing: any JSON value, at any place in a document."""

from hypothesis import strategies as st

REMOVED = object()

_EDGES = [0, 1, -1, 2, 3, 513, 2**20, 2**31, 2**63, 10**30, 0.5, 1e308, "", "..", "1", "\0", "\ud800"]
_SCALARS = (
    st.none() | st.booleans() | st.sampled_from(_EDGES) | st.integers() | st.floats() | st.text(max_size=4)
)
JSON_VALUES = st.just(REMOVED) | st.recursive(
    _SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=4,
)


def places_in(document):
    """The path of keys to every value in it."""
    items = enumerate(document) if isinstance(document, list) else getattr(document, "items", tuple)()
    return [(key, *below) for key, value in items for below in [(), *places_in(value)]]


def with_value(document, place, value):
    parent = document
    for key in place[:-1]:
        parent = parent[key]
    if value is REMOVED:
        del parent[place[-1]]
    else:
        parent[place[-1]] = value
    return document
