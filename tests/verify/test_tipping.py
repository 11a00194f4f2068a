"""A token may be far from transformers' only where rounding in transformers moves it far too."""

import numpy as np
import torch
from meshwright.api import load
from meshwright.frontend.checkpoint.reference import TransformersReference
from meshwright.verify.checkpoint import _Judged, _Result
from support.checkpoints import VOCABULARY, save


def test_only_tokens_near_a_routers_tie_can_tip(tmp_path):
    save("fused_experts", tmp_path, dtype=torch.bfloat16)
    reference = TransformersReference(load(tmp_path).source.checkpoint)
    feeds = {"input_ids": np.arange(VOCABULARY)[:, None]}
    logits = reference.run(feeds)["logits"]
    result = _Result("logits", logits, feeds, lambda outputs: outputs["logits"])
    judged = _Judged(result, logits, np.abs(logits).max())
    moved = np.max([judged.errors_in(each) for each in reference.run_disturbed(feeds, 0)], axis=0)
    assert moved.max() > 5 * np.median(moved) > 0
    for token, tips in ((moved.argmax(), True), (moved.argmin(), False)):
        errors = np.where(np.arange(VOCABULARY) == token, moved.max(), 0)
        assert judged.can_tip(reference, errors, 1e-4) == tips
