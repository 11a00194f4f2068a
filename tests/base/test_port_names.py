import pytest
from meshwright.base.plan import StatePair
from meshwright.base.port_names import recognise_decoder

TOKENS = {"input_ids": ("b", "n"), "attention_mask": ("b", "t")}
LOGITS = {"logits": ("b", "n", 96)}
PAST, PRESENT = ("b", 4, "p", 8), ("b", 4, "t", 8)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("past_key_values.{}.{}", "present.{}.{}"),
        ("past_key_values.{}.{}", "present_key_values.{}.{}"),
        ("past_{1}_{0}", "present_{1}_{0}"),
        ("past_{1}_in{0}", "past_{1}_out{0}"),
        ("{1}_cache.{0}", "new_{1}_cache.{0}"),
    ],
)
def test_states_are_paired_by_name(before, after):
    parts = [(layer, kind) for layer in (1, 11) for kind in ("key", "value")]
    inputs = TOKENS | {before.format(*part): PAST for part in parts}
    outputs = LOGITS | {after.format(*part): PRESENT for part in reversed(parts)}
    roles, generation = recognise_decoder(inputs, outputs)
    assert roles == {"input_ids": "tokens", "attention_mask": "mask"}
    assert generation.states == tuple(
        StatePair(before.format(*part), after.format(*part), 2) for part in parts
    )
    assert (generation.padding, generation.step) == (None, None)


def test_a_recurrent_state_at_a_fixed_step():
    inputs = {"input_ids": ("b", 1), "past_conv.0": ("b", 8, 4)}
    _, generation = recognise_decoder(inputs, LOGITS | {"present_conv.0": ("b", 8, 4)})
    assert (generation.states[0].grows, generation.step) == (None, 1)


@pytest.mark.parametrize(
    ("inputs", "outputs"),
    [
        ({"use_cache_branch": (1,)}, {}),
        ({"past_key_0": PAST}, {"present_key_1": PRESENT}),
        ({"past_key_0": ("b", "heads", "p", 8)}, {"present_key_0": PRESENT}),
        ({"past_key_0": ("b", 4, 5, 8)}, {"present_key_0": ("b", 4, 6, 8)}),
        ({"past_0": (2, 1, 4, "p", 8)}, {"present_0": (2, 1, 4, "t", 8)}),
        ({"attention_mask": ("b", 128)}, {}),
        ({"position_ids": (3, "b", "n")}, {}),
        ({"input_ids": None}, {}),
        ({}, {"logits": ("b", 2)}),
    ],
)
def test_ports_that_leave_a_doubt_are_not_recognised(inputs, outputs):
    assert recognise_decoder(TOKENS | inputs, LOGITS | outputs) is None
