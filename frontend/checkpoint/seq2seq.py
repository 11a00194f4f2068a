"""Encoder-decoders. The encoder also computes the keys and values that the decoder reads."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Final

import torch
from msgspec.structs import replace
from transformers.modeling_outputs import BaseModelOutput

from ...ir.graph import GraphOp
from . import dataflow
from .conditions import BATCH, SOURCE
from .decoder import PAST_PREFIX, DecoderTracer
from .encoder import roles_of, source_inputs, source_sizes
from .folder import Logits
from .states import PROBE_BATCH, cache_slots
from .tracing import Ports, fake_run, trace

_HIDDEN: Final = "encoder_hidden_states"


class Seq2SeqTracer(DecoderTracer):
    ARGUMENT_PREFIX = "decoder_"

    def __init__(self, model: Any, logits: Logits) -> None:
        super().__init__(model, logits)
        self._source_sizes = source_sizes(model, SOURCE)
        with fake_run(model) as recorder:
            ports = Ports(recorder, {**self._source_sizes, BATCH: PROBE_BATCH})
            encoded = model.get_encoder()(**source_inputs(model, ports, SOURCE))[0]
        self._hidden_type, (_, self._source_length, self._width) = encoded.dtype, encoded.shape
        self._is_masked = "attention_mask" in ports.names
        if len(self._source_sizes) > 1:  # It has a length beside the batch.
            self.symbols[SOURCE] = self._source_length

    def graphs(self) -> Iterator[GraphOp]:
        (decoder,) = super().graphs()
        traced = trace(self.model, self._encode, self._source_sizes, {})
        self.remarks += traced.conditions.remarks(SOURCE)
        encoder = traced.graph("encoder")
        encoder.roles = roles_of(traced.input_names)
        dataflow.keep_outputs(encoder, dataflow.inputs_of(decoder).keys())
        traced_up_to = traced.conditions.largest(SOURCE) if SOURCE in self._source_sizes else None
        longest = min(filter(None, (traced_up_to, dataflow.position_limit(encoder))), default=None)
        assert decoder.generation is not None
        decoder.generation = replace(
            decoder.generation, encoder="encoder", max_source_length=longest
        )
        yield from (decoder, encoder)

    def other_arguments(self, ports: Ports) -> dict[str, Any]:
        batch, length = ports.sizes[BATCH], ports.sizes.get(SOURCE, self._source_length)
        arguments: dict[str, Any] = {}
        if self._is_masked:
            mask = ports.add("encoder_attention_mask", torch.int64, batch, length)
            arguments["attention_mask"] = mask
        hidden: Any = ports.add(_HIDDEN, self._hidden_type, batch, length, self._width)
        for state in self.layout.unchanged if self.layout else ():
            state.slot.put(self.state_port(ports, state, len(state.shape) - 2, length))
        return arguments | {"encoder_outputs": BaseModelOutput(last_hidden_state=hidden)}

    def _encode(self, ports: Ports) -> dict[str, torch.Tensor]:
        """Run the whole model on one token. What the results do not need is dropped later."""
        arguments = source_inputs(self.model, ports, SOURCE)
        start = torch.zeros((ports.sizes[BATCH], 1), dtype=torch.int64)
        outputs = self.model(**arguments, decoder_input_ids=start, use_cache=True, return_dict=True)
        slots = {slot.name: slot for slot in cache_slots(outputs.get("cache"))}
        names = [state.slot.name for state in (self.layout.unchanged if self.layout else ())]
        cross = {PAST_PREFIX + name: slots[name].get() for name in names}
        return {_HIDDEN: outputs.encoder_last_hidden_state} | cross
