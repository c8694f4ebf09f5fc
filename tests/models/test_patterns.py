import re
from unittest.mock import Mock

from hypothesis import given, settings
from hypothesis import strategies as st

from torch_mmaops.checkpoints.patterns import PatternTable
from torch_mmaops.checkpoints.settings import Entry

TOKENS = [*"12a.|()?*+$", r"\.", r"\d", "[12]", "[^1]", "{2}", "{0,1}", "(?!", "(?:", r"\x31", ".*"]


def create_table(patterns):
    return PatternTable((x, Entry("config.json", "dynamic", x), x) for x in patterns)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(TOKENS), max_size=6).map("".join))
def test_index_never_changes_which_names_match(pattern):
    try:
        compiled = re.compile(pattern)
    except re.error:
        return
    table = create_table([pattern])
    for name in ("", "a", "1", "2", "11", "12", "21", "a.1", "a.12.a", "1.2"):
        assert table.find_values([name]) == ([pattern] if compiled.match(name) else [])


def test_one_pattern_per_layer_takes_a_linear_number_of_matches():
    patterns = [rf".*\.{index}\.mlp\.(up|down)_proj$" for index in range(500)]
    table = create_table(patterns)
    table._matches = Mock(wraps=table._matches)
    for index, pattern in enumerate(patterns):
        assert table.find_values([f"model.layers.{index}.mlp.up_proj"]) == [pattern]
    assert table._matches.call_count <= 6 * len(patterns)
