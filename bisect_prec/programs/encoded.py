"""An encoder, and then its decoder for each token. `folders/joined.py` says how they are one model."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from onnx import helper

from ..base.phrases import listed
from ..errors import InputError, blaming_the_data
from ..folders.joined import LOGITS, PREFIXES, TOKEN_NAMES, in_its_file, parts_of
from ..folders.layout import ENCODER, FIRST, LATER
from ..graph.evaluate import Rule
from ..graph.model import Model, Values
from ..reference.engine import Reference
from .cache import DERIVED, MASK, TOKENS, token_inputs
from .decoding import Generating
from .stepped import SteppedRun

_SOURCE_MASK = "encoder_attention_mask"


@dataclass(frozen=True)
class EncoderDecoder:
    whole: Model
    reference: Reference

    logits = LOGITS

    @property
    def model(self) -> Model:
        """The part that reads the data."""
        return parts_of(self.whole)[ENCODER]

    @property
    def filled(self) -> list[str]:
        return [name for name in self.model.graph.inputs if name == MASK]

    @cached_property
    def kinds(self) -> dict[str, str]:
        """Each of the decoders' inputs that no output feeds, with its usual name."""
        names = (name for name in self.whole.graph.inputs if name not in (*self.model.graph.inputs, *self.sources))
        kinds = {name: in_its_file(name).removeprefix("decoder_") for name in names}
        if unknown := [kind for kind in kinds.values() if kind not in (TOKENS, _SOURCE_MASK, *DERIVED)]:
            raise InputError(
                f"--decode has no rule for the decoder's input {listed(unknown)}. "
                "Name one file, leave out --decode, and give all its inputs as DATA."
            )
        return kinds

    @cached_property
    def sources(self) -> dict[str, list[str]]:
        """For each input that is handed on, the outputs that stand for it. The first is that of the first step."""
        outputs, encoded, found = set(self.whole.graph.outputs), self.model.graph.outputs, {}
        for name in (name for name in self.whole.graph.inputs if name not in self.model.graph.inputs):
            own = in_its_file(name)
            options = [PREFIXES[ENCODER] + own]
            if own == "encoder_hidden_states":
                options = [PREFIXES[ENCODER] + "last_hidden_state" if encoded[1:] else encoded[0]]
            elif own.startswith("past_key_values"):
                options = [PREFIXES[role] + own.replace("past_key_values", "present") for role in (FIRST, LATER)]
            if options[0] in outputs:
                found[name] = [option for option in options if option in outputs]
        return found

    @property
    def tokens(self) -> str:
        return next(name for own in TOKEN_NAMES if (name := PREFIXES[FIRST] + own) in self.whole.graph.inputs)


@dataclass(frozen=True, eq=False, kw_only=True)
class Encoded(Generating):
    """The feeds also hold the encoder's inputs. Without a decoder for a cache, each step reads all the tokens."""

    pair: EncoderDecoder

    @property
    def states(self) -> Mapping[str, str]:
        return {name: outputs[0] for name, outputs in self.pair.sources.items()}

    @property
    def links(self) -> list[tuple[str, str]]:
        logits = [(LOGITS, name) for name in self.pair.whole.graph.outputs if name == PREFIXES[LATER] + LOGITS]
        return [*logits, *((name, output) for name, outputs in self.pair.sources.items() for output in outputs)]

    def parts(self, model: Model, step: int) -> list[Model]:
        parts = parts_of(model)
        return [parts.get(LATER, parts[FIRST])] if step else [parts[ENCODER], parts[FIRST]]

    def inputs(self, feeds: Values, step: int) -> Values:
        pair, tokens = self.pair, self.read_by(feeds, step)
        part = self.parts(pair.whole, step)[-1]
        past = tokens.shape[1] - 1 if part is parts_of(pair.whole).get(LATER) else 0
        kinds = {name: pair.kinds[name] for name in part.graph.inputs if name in pair.kinds}
        values = token_inputs(part, kinds, tokens[:, past:], past)
        source = {name: feeds[name] for name in pair.model.graph.inputs}
        for name in (name for name, kind in kinds.items() if kind == _SOURCE_MASK):
            mask = source.get(MASK, np.ones(next(iter(source.values())).shape[:2]))
            values[name] = mask.astype(helper.tensor_dtype_to_np_dtype(part.types[name]))
        return source | values

    def handed_on(self, outputs: Values) -> Values:
        return {
            name: outputs[output]
            for name, sources in self.pair.sources.items()
            for output in sources
            if output in outputs
        }

    def results(self, outputs: Values) -> Values:
        return outputs if LOGITS in outputs else outputs | {LOGITS: outputs[PREFIXES[LATER] + LOGITS]}

    def whole_call(self, run: SteppedRun, rule: Rule) -> Values:
        """A part that does not run at this step gets the inputs of the nearest one at which it does."""
        feeds = run.feeds
        if not run.step:
            run = run.copy()
            with blaming_the_data():
                run.call_unwatched(rule)
        return self.inputs(feeds, 0) | run.values | self.inputs(feeds, run.step)

    def started(self, source: Values) -> Values:
        """The feeds for the encoder's inputs, with the tokens that the folder starts with."""
        start = list(self.generation.start)
        if not start:
            raise InputError(
                "The folder does not say with which token its decoder starts. "
                "Put decoder_start_token_id in its generation_config.json."
            )
        if None in start:
            place = start.index(None)
            start[place] = self._language(source | {self.tokens: np.array([start[:place]])})
        return self.with_room(source | {self.tokens: np.array([start])})

    def _language(self, feeds: Values) -> int:
        run = replace(self, count=1).start(self.pair.whole, feeds)
        with blaming_the_data():
            run.call_unwatched(lambda node: self.pair.reference)
        logits = run.last[LOGITS][0, -1]
        return max(self.generation.languages, key=lambda token: logits[token] if token < len(logits) else -np.inf)
