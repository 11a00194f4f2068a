"""Pass options as people type them."""

from dataclasses import dataclass
from typing import Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from meshwright.base.errors import UsageError
from meshwright.base.registry import registry
from meshwright.rewrite.passes import Pass
from meshwright.rewrite.pipeline import format_pass, parse_pipeline


@dataclass(frozen=True)
class Sample(Pass):
    name = "sample"
    budget: str = ""
    block_size: int | None = None
    ratio: float = 1.0
    names: tuple[str, ...] = ()
    mode: Literal["fast", "slow"] = "fast"
    eager: bool = False


@pytest.fixture(autouse=True, scope="module")
def _only_the_sample_pass():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry(), "passes", {"sample": Sample})
        yield


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("budget=512MiB", Sample(budget="512MiB")),
        ("budget=0.5g ratio=1e-3", Sample(budget="0.5g", ratio=0.001)),
        (' budget = "1, {2} 3" ', Sample(budget="1, {2} 3")),
        ("block-size=32, mode=SLOW", Sample(block_size=32, mode="slow")),
        ("block_size=-1", Sample(block_size=-1)),
        ("names=a.*:0,b/c eager", Sample(names=("a.*:0", "b/c"), eager=True)),
        ("names=[a, 'b c'],eager=false", Sample(names=("a", "b c"))),
        ("names=7", Sample(names=("7",))),
    ],
)
def test_options(options, expected):
    assert parse_pipeline(f"sample, sample{{{options}}}") == [Sample(), expected]
    assert parse_pipeline(format_pass(expected)) == [expected]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("smaple", "did you mean sample"),
        ("sample{budgte=1}", "did you mean budget"),
        ("sample{ratio=much}", 'ratio must be a number, not "much"'),
        ("sample{mode=odd}", "must be one of fast, slow"),
        ("sample{budget}", "budget needs a value"),
        ("sample{ratio=1 ratio=2}", "given twice"),
        ("sample{budget=1", "quoted for the shell"),
    ],
)
def test_mistakes(text, message):
    with pytest.raises(UsageError, match=message):
        parse_pipeline(text)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.sampled_from([*"{}[]=, \"'1", "sample", "names", "ratio", "eager"])))
def test_any_text_parses_or_is_bad_usage(words):
    try:
        found = parse_pipeline("sample{" + "".join(words) + "}")
    except UsageError:
        return
    assert all(isinstance(instance, Sample) for instance in found)
