import numpy as np
import pytest
from meshwright.api import Generator
from meshwright.runtime.generation.sampling import Sampling
from support.decoders import greedy, write_decoder

SCORES = np.random.default_rng(0).standard_normal(50, np.float32) * 2


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(0.7, 50, 1.0), (1.0, 5, 1.0), (1.0, 99, 0.8), (1.5, 20, 0.6), (1.0, 50, 1e-6)],
)
def test_probabilities_are_those_of_transformers(temperature, top_k, top_p):
    import torch
    from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    scores = torch.from_numpy(SCORES)[None]
    scores = TopKLogitsWarper(top_k)(None, TemperatureLogitsWarper(temperature)(None, scores))
    expected = TopPLogitsWarper(top_p)(None, scores).softmax(1)[0].numpy()
    weights = Sampling(temperature, top_k, top_p).weights(SCORES)
    np.testing.assert_allclose(weights / weights.sum(), expected, rtol=1e-4)


def test_draws_follow_the_probabilities():
    sampling, scores = Sampling(top_k=3, seed=0), np.log(np.float32([1, 0.5, 3, 0.1, 6]))
    draws = sampling.draws_for([])
    counts = np.bincount([sampling.choose(scores, draws) for _ in range(4000)])
    np.testing.assert_allclose(counts / 4000, [0.1, 0, 0.3, 0, 0.6], rtol=0.15)


def test_a_seed_fixes_a_rows_tokens_whatever_its_batch(tmp_path):
    with Generator(write_decoder(tmp_path / "m.onnx")) as generator:

        def last(*prompts, **options):
            return generator.generate(*prompts, max_new_tokens=20, **options)[-1].tokens

        alone = last([3, 4], temperature=2, seed=1)
        assert alone == last([9], [5, 6, 7], [3, 4], temperature=2, seed=1)
        assert alone != last([3, 4], temperature=2, seed=2)
        assert last([3, 4], temperature=2) != last([3, 4], temperature=2)
        assert last([3, 4], temperature=0) == last([3, 4], top_k=1) == greedy([3, 4], 20)[0]
