"""The data of a stream, of a decoder, and of a decoder that runs once with an empty cache."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
from onnx import helper

from ..base.phrases import counted, listed, shape_text
from ..data.dataset import Batch, Dataset, DataSource
from ..data.media.tokenizer import Tokenizer, open_tokenizer
from ..errors import InputError, NodeError, blaming_the_data
from ..folders.joined import is_joined
from ..graph.evaluate import Run
from ..graph.model import Model, Value, Values
from ..reference.engine import Reference
from ..settings import Settings
from .cache import MASK, TOKENS, Decoder, not_recognised, obstacle
from .decoding import Decoding
from .encoded import Encoded, EncoderDecoder
from .feedback import described, misfit, parse_states, shape_fits, shape_of, with_optional, without_states
from .generation import Generation
from .stepped import Stepped
from .stream import Stream


def open_data(source: DataSource, reference: Reference, settings: Settings, origin: Path | None) -> Dataset:
    """`origin` is the user's model file, beside which a tokenizer may lie."""
    model = reference.model
    _check(model, settings)
    if settings.state:
        return StreamData(source, reference, settings)
    if settings.decode and is_joined(model):
        return Sources(source, EncoderDecoder(model, reference), settings, origin)
    why = obstacle(model)
    if settings.decode:
        if why:
            raise not_recognised(model, why)
        return Prompts(source, Decoder(model, reference), settings, origin)
    decoder = Decoder(model, reference)
    if why or not settings.input_shapes.keys().isdisjoint(decoder.filled):
        return Dataset(source, model, settings, origin)
    return Uncached(source, decoder, settings, origin)


def _check(model: Model, settings: Settings) -> None:
    for flag, count in ("--steps", settings.steps), ("--decode", settings.decode):
        if count is not None and count < 1:
            raise InputError(f"{flag} must be at least 1.")
        if count is not None and count > settings.max_iterations:
            raise InputError(f"{flag} is over {settings.max_iterations:,}. Raise that limit with --max-iterations.")
    if settings.steps and not settings.state:
        raise without_states(model)


class Uncached(Dataset):
    """What the data lacks is filled in as for the first step."""

    def __init__(self, source: DataSource, decoder: Decoder, settings: Settings, origin: Path | None) -> None:
        super().__init__(source, with_optional(decoder.model, decoder.filled), settings, origin)
        self._decoder = decoder

    def samples(self) -> Iterator[Batch]:
        decoder = self._decoder
        for sample in super().samples():
            feeds, tokens = sample.feeds, sample.feeds[TOKENS]
            if lacking := [name for name in decoder.caches if name not in feeds]:
                if len(lacking) < len(decoder.caches):
                    raise InputError(f"{sample.label} lacks the cache {listed(lacking)}. Give all of them, or none.")
                feeds = feeds | decoder.empty(len(tokens))
                self.note(
                    f"The {counted(len(lacking), 'cache')} started empty, so this tests the prompt alone. "
                    "To generate tokens with the cache, add --decode 32."
                )
            yield replace(sample, feeds=decoder.inputs(tokens, decoder.length_of(feeds), feeds.get(MASK)) | feeds)


class SteppedData(Dataset):
    """Its samples are first steps."""

    _reference: Reference

    def courses(self) -> Iterator[Batch]:
        raise NotImplementedError

    def samples(self) -> Iterator[Batch]:
        for course in self.courses():
            calls = course.program.calls(self._reference.model, course.feeds, lambda node: self._reference)
            yield Batch(next(calls), course.label)

    def calls(self, batch_size: int | None) -> Iterator[Values]:
        for course in self.courses():
            program = course.program
            assert isinstance(program, Stepped)
            run = program.start(self._reference.model, course.feeds)
            for step in range(program.count):
                yield program.whole_call(run, lambda node: self._reference)
                run.call_unwatched(lambda node: self._reference)
                if not program.follow(course.feeds, step, run.last):
                    break


class Prompts(SteppedData):
    def __init__(
        self, source: DataSource, decoder: Decoder | EncoderDecoder, settings: Settings, origin: Path | None
    ) -> None:
        self.decoder, self._count, self._reference = decoder, settings.decode or 1, decoder.reference
        self.tokenizer: Tokenizer | None = None
        texts = [settings.prompt] if isinstance(settings.prompt, str) else settings.prompt
        has_data = source is not None and not (isinstance(source, list | tuple) and not source)
        if bool(texts) == has_data:
            raise InputError(f"--decode takes its prompts from either a file with texts or {TOKENS}, or --prompt TEXT.")
        if texts:
            self.tokenizer = open_tokenizer(origin, settings.chat)
            source = [{TOKENS: np.array([self.tokenizer.encode(text)], np.int64)} for text in texts]
        super().__init__(source, with_optional(decoder.model, decoder.filled), settings, origin)
        self.arguments = () if texts else self.arguments
        with suppress(InputError):  # tokens need no tokenizer, but are shown as text if there is one
            self.tokenizer = self.tokenizer or self.media.tokenizer
        self.generation = Generation.beside(origin)
        if ignored := self.generation.ignored:
            self.note(f"Each token is the likeliest one. The folder's {listed(ignored)} played no part.")

    @property
    def files(self) -> list[Path]:
        return list(dict.fromkeys((*(self.tokenizer.files if self.tokenizer else ()), *super().files)))

    def courses(self) -> Iterator[Batch]:
        """One for each row, with room for the tokens that the reference will choose."""
        assert isinstance(self.decoder, Decoder)
        program = Decoding(
            decoder=self.decoder, generation=self.generation, logits=self.decoder.logits, count=self._count
        )
        numbers = itertools.count()
        for sample in Dataset.samples(self):
            rows = sample.feeds[TOKENS]
            mask = sample.feeds.get(MASK, np.ones(rows.shape))
            if mask.shape != rows.shape or not len(rows):
                shape = shape_text(rows.shape)
                raise InputError(f"{sample.label} is no batch of prompts, with {TOKENS} {shape}. Give only {TOKENS}.")
            if unused := [name for name in self.decoder.filled if name in sample.feeds and name != MASK]:
                self.note(f"Left out, as --decode makes them itself: {listed(unused)}.")
            for row, live in zip(rows, mask, strict=True):
                label = f"prompt {next(numbers)}"
                if not live.any():
                    raise InputError(f"There are no tokens in {label}. Give at least one.")
                feeds = self.decoder.empty() | {TOKENS: row[live != 0][None]}
                yield Batch(program.with_room(feeds), label, program=program)


class Sources(Prompts):
    """What an encoder reads: texts, sounds or images."""

    decoder: EncoderDecoder

    def courses(self) -> Iterator[Batch]:
        return (replace(course, feeds={name: x.copy() for name, x in course.feeds.items()}) for course in self._courses)

    @cached_property
    def _courses(self) -> list[Batch]:
        """One for each row. Finding its language takes a run of the encoder."""
        pair, courses = self.decoder, list[Batch]()
        program = Encoded(
            pair=pair, generation=self.generation, logits=pair.logits, tokens=pair.tokens, count=self._count
        )
        for sample in Dataset.samples(self):
            if len({np.shape(x)[:1] for x in sample.feeds.values()} - {(0,)}) != 1:
                raise InputError(f"The inputs in {sample.label} do not have the same rows. Give one for each prompt.")
            for row in range(_rows_of(sample.feeds)):
                label = f"prompt {len(courses)}"
                source = self._unpadded({name: x[row : row + 1] for name, x in sample.feeds.items()}, label)
                courses.append(Batch(program.started(source), label, program=program))
        return courses

    def _unpadded(self, source: Values, label: str) -> Values:
        if MASK not in self.decoder.filled:
            return source
        dtype = helper.tensor_dtype_to_np_dtype(self.model.types[MASK])
        mask = source.get(MASK, np.ones(next(iter(source.values())).shape[:2], dtype))
        if not mask.any():
            raise InputError(f"There are no tokens in {label}. Give at least one.")
        source = source | {MASK: mask}
        if TOKENS not in source or isinstance((shape_of(TOKENS, self.model) or (None,))[-1], int):
            return source
        return {name: x[:, mask[0] != 0] if x.shape == mask.shape else x for name, x in source.items()}


class StreamData(SteppedData):
    def __init__(self, source: DataSource, reference: Reference, settings: Settings) -> None:
        self._reference, self._settings = reference, settings
        self._states = parse_states(settings.state, reference.model)
        super().__init__(source, with_optional(reference.model, self._states), settings)

    def courses(self) -> Iterator[Batch]:
        yield self._course

    def _steps(self) -> Iterator[tuple[Values, Values]]:
        """Each one's state, as far as the data has it, and its other inputs."""
        for sample in Dataset.samples(self):
            state = {name: x for name, x in sample.feeds.items() if name in self._states}
            rest = replace(sample, feeds={name: x for name, x in sample.feeds.items() if name not in state})
            for batch in self.split(rest, self._settings.batch_size):
                if batch.real_rows:
                    raise InputError(f"{batch.label} leaves {counted(batch.real_rows, 'row')} over. Cut them off.")
                yield state, batch.feeds

    @cached_property
    def _course(self) -> Batch:
        wanted = self._settings.steps
        states, steps = zip(*itertools.islice(self._steps(), wanted), strict=True)
        if any(step.keys() != steps[0].keys() for step in steps):
            raise InputError("The samples do not all have the same inputs. Give every step the same ones.")
        if any(state and state is not states[0] for state in states):
            self.note("Only the first sample's state was read. The later steps got theirs from the model.")
        if len(steps) == 1 and (rows := _rows_of(steps[0])) > 1:
            self.note(f"Each step read all {rows:,} rows of the data. To make each row a step, add --batch-size 1.")
        elif len(steps) == 1 and not wanted:
            self.note("The data is one step. To repeat it, add --steps N.")
        feeds = {name: _joined([step[name] for step in steps]) for name in steps[0]}
        program = Stream(fed_back=self._states, count=wanted or len(steps))
        return Batch(feeds | self._first_state(states[0], steps[0]), "the stream", program=program)

    def _first_state(self, given: Values, inputs: Values) -> Values:
        model = self._reference.model
        given = {name: model.weights[name].read() for name in self._states if name in model.weights} | given
        lacking = [name for name in self._states if name not in given]
        for size in _rows_of(inputs), 0:
            zeros = {name: self._zeros(name, inputs | given, size) for name in lacking}
            try:
                after = Run(model, inputs | given | zeros).finish(lambda node: self._reference)
                break
            except NodeError as error:
                failure = error
        else:
            if lacking:
                raise InputError(
                    f"The model cannot run on a first state of zeros: {failure}. "
                    f"Put {listed([described(name, model) for name in lacking])} in the data."
                )
            with blaming_the_data():
                raise failure
        for name, output in self._states.items():
            if isinstance(after[output], np.ndarray) and not shape_fits(after[output].shape, shape_of(name, model)):
                raise misfit(output, name, model, after[output].shape)
        for name, x in zeros.items():
            # An axis that grows starts empty.
            dims = zip(x.shape, after[self._states[name]].shape, strict=True)
            zeros[name] = np.zeros([old if old == new else 0 for old, new in dims], x.dtype)
        if zeros:
            self.note(f"The first state is zeros: {listed([f'{n} {shape_text(x.shape)}' for n, x in zeros.items()])}.")
        return given | zeros

    def _zeros(self, name: str, others: Values, otherwise: int) -> Value:
        """A size with a name is that of another input."""
        model = self._reference.model
        if (shape := shape_of(name, model)) is None:
            raise InputError(f"The model does not give the shape of {name}. Put its first value in the data.")
        arrays = ((shape_of(other, model) or (), x) for other, x in others.items() if isinstance(x, np.ndarray))
        named = {dim: size for dims, x in arrays for dim, size in zip(dims, x.shape, strict=False) if dim}
        sizes = [dim if isinstance(dim, int) else named.get(dim, otherwise) if dim else otherwise for dim in shape]
        return np.zeros(sizes, helper.tensor_dtype_to_np_dtype(model.types[name]))


def _rows_of(inputs: Values) -> int:
    return next((len(x) for x in inputs.values() if isinstance(x, np.ndarray) and x.ndim > 1), 1)


def _joined(samples: list[Value]) -> Value:
    is_regular = all(isinstance(x, np.ndarray) and x.shape == samples[0].shape for x in samples)
    return np.stack(samples) if is_regular else samples
