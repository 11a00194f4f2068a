"""Prepares what a decoder starts from: its first tokens, and what the encoder gives it."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from ...base.companions import TokenRules
from ...base.dtypes import Array
from ...base.errors import Diagnostic, MeshwrightError
from ...base.port_names import ENCODED
from ...base.wording import counted, some
from ..steps import Values
from .decoder import Decoder
from .encoder import Encoder
from .feeds import feeds_by_role, input_with
from .opening import with_openings


@dataclass
class DecoderRequest:
    prompts: list[list[int]]
    """The decoder's first tokens in each row."""
    fixed: Values
    """Its inputs that are the same at every step."""
    features: Array | None = None
    warnings: list[Diagnostic] = field(default_factory=list[Diagnostic])

    def part(self, rows: range, placeholder: int | None) -> DecoderRequest:
        """The request of some consecutive rows."""
        if len(rows) == len(self.prompts):
            return self
        own, features = slice(rows.start, rows.stop), self.features
        if features is not None:
            counts = [sum(token == placeholder for token in prompt) for prompt in self.prompts]
            features = features[sum(counts[: rows.start]) : sum(counts[: rows.stop])]
        fixed = {name: value[own] for name, value in self.fixed.items()}
        return DecoderRequest(self.prompts[own], fixed, features)


def filler_token(decoder: Decoder) -> int:
    """A token for places whose results are not used. A config's own may be out of range."""
    return int(decoder.generation.placeholder == 0)


def prepare(
    decoder: Decoder,
    encoder: Encoder | None,
    rules: TokenRules,
    prompts: list[list[int]],
    inputs: Values,
) -> DecoderRequest:
    """Run the encoder, if the model has one and the prompts need it."""
    fixed = {name: value for name, value in inputs.items() if decoder.roles.get(name) == "data"}
    data = {name: value for name, value in inputs.items() if name not in fixed}
    if encoder is None:
        if ENCODED in decoder.inputs and ENCODED not in fixed:
            raise decoder.plan.error(f"it takes {ENCODED}; name the encoder with --encoder")
        if data:
            raise MeshwrightError(f"generating with this model takes no {some(list(data))}")
        return DecoderRequest(prompts, fixed)
    if (name := input_with("features", decoder.roles)) is not None:
        return _with_features(decoder, encoder, name, DecoderRequest(prompts, fixed), data)

    limit, longest = decoder.generation.max_source_length, max(map(len, prompts), default=0)
    if limit is not None and longest > limit:
        raise decoder.plan.error(
            f"the encoder reads up to {limit} tokens, and the prompt has {longest}; shorten it"
        )
    outputs, mask, warnings = encoder.run(prompts, filler_token(decoder), data)
    results = {name: value for name, value in outputs.items() if name in decoder.inputs}
    if not results:
        raise decoder.plan.error("the decoder takes none of the encoder's outputs")
    fixed |= results
    if mask is not None:
        fixed |= feeds_by_role(decoder, decoder.roles, {"source_mask": mask})
    batch = len(next(iter(results.values())))
    if encoder.takes_tokens or not prompts:
        prompts = [[] for _ in range(batch)]
    if len(prompts) != batch:
        given = counted(len(prompts), "prompt")
        raise MeshwrightError(f"the inputs are a batch of {batch}, with {given}; give one for each")
    return DecoderRequest(with_openings(decoder, rules, prompts, fixed), fixed, None, warnings)


def _with_features(
    decoder: Decoder, encoder: Encoder, name: str, request: DecoderRequest, data: Values
) -> DecoderRequest:
    placeholder = decoder.generation.placeholder
    if count := sum(token == placeholder for prompt in request.prompts for token in prompt):
        outputs, _, request.warnings = encoder.run([], filler_token(decoder), data)
        if name not in outputs:
            raise decoder.plan.error(f"the encoder does not return {name}")
        request.features = features = outputs[name].reshape(-1, outputs[name].shape[-1])
        if count != (rows := len(features)):
            raise MeshwrightError(
                f"the prompts have {counted(count, 'placeholder')} (token {placeholder}), but the "
                f"encoder gave {counted(rows, 'row')} of features; each row needs one"
            )
        return request
    if data:
        message = f"{some(list(data))} is not used: no prompt has the placeholder, {placeholder}"
        request.warnings.append(Diagnostic("warning", message))
    shape = decoder.inputs[name].shape
    request.features = np.zeros((0, shape[-1] if shape and isinstance(shape[-1], int) else 0))
    return request
