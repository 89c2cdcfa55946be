"""Generation, on the library that the `nibble` program uses."""

from __future__ import annotations

import contextlib
import functools
import importlib.machinery
import importlib.util
import itertools
import json
import os
import secrets
import warnings
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack, overload

from ._answers import Answer, Message, Settings
from ._folder import model_file
from ._library import NibbleError, built_file
from ._session import ORT_CURE, Option, option_texts
from ._statistics import Statistics

if TYPE_CHECKING:
    from ._native import Engine

Prompt = str | Sequence[int]
"""A text, or token ids."""

CacheFormat = Literal["turbo2", "turbo3", "turbo4", "q8"]

_DRAFTERS = ("ngram", "mtp")
_calls = itertools.count()


class Model:
    """A language model on one GPU, with its cache. Threads may share it, and their calls then run as one batch.

    Args:
        model: A model folder, a file in it, or a Hugging Face repository. A checkpoint is exported first.
        options: Provider options, such as `{"batch_invariant": True}`.
        device: Which of the usable GPUs to run on.
        batch: The most sequences that run together.
        context: The most tokens of a sequence. By default, the model's context, or as much of it as the cache holds.
        cache_tokens: The tokens that the cache holds in all. By default, what a full batch can use, within nine
            tenths of the free memory.
        speculate: What drafts the next tokens, so that a step can check several: "ngram", "mtp" for the model's own
            head, or a smaller model with the same tokenizer.
        drafts: The drafts of a sequence in a step, from 1 to 7. By default that follows the acceptance and the load.
        kv: Compresses the cache's keys and values to this format. Keys become q8, with a warning, in a model that is
            known to need it. Start with `keys="turbo4", values="turbo2", recent=128`.
        keys: The format of keys, whatever the model.
        values: The format of values.
        recent: A query sees the first 4 tokens and this many of its newest in 16 bits, from 1 to 1,024.
        q8_edges: So many of the first and of the last attention layers get q8.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        options: Mapping[str, Option] | None = None,
        *,
        device: int = 0,
        batch: int = 16,
        context: int | None = None,
        cache_tokens: int | None = None,
        speculate: str | os.PathLike[str] | None = None,
        drafts: int | None = None,
        kv: CacheFormat | None = None,
        keys: CacheFormat | None = None,
        values: CacheFormat | None = None,
        recent: int | None = None,
        q8_edges: int | None = None,
    ) -> None:
        limits, libraries = (batch, context, cache_tokens), (_ort_package(), built_file("libnibble_ep.so"))
        if device < 0 or any(limit is not None and limit < 1 for limit in limits):
            raise ValueError("device must be at least 0, and batch, context and cache_tokens at least 1")
        if drafts is not None and (speculate is None or drafts < 1):
            raise ValueError("drafts must be at least 1, and needs speculate")
        if any(setting is not None for setting in (keys, values, recent, q8_edges)) and not (kv or (keys and values)):
            raise ValueError("a compressed cache needs kv, or both keys and values")
        if any(count is not None and count < 1 for count in (recent, q8_edges)):
            raise ValueError("recent and q8_edges must be at least 1")
        formats: list[str | None] = [kv, keys, values]
        engine, file, texts = _native().Engine, model_file(model), list(option_texts(options).items())
        drafter = None if speculate is None else str(speculate) if speculate in _DRAFTERS else model_file(speculate)
        with _translated():
            cache = (formats, recent, q8_edges)
            self._engine: Engine = engine(file, libraries, device, texts, limits, (drafter, drafts), cache)

    @overload
    def generate(self, prompt: Prompt, *, raw: bool = ..., **settings: Unpack[Settings]) -> Answer: ...  # type: ignore[overload-overlap]
    @overload
    def generate(self, prompt: Sequence[Prompt], *, raw: bool = ..., **settings: Unpack[Settings]) -> list[Answer]: ...
    def generate(self, prompt: Any, *, raw: bool = False, **settings: Unpack[Settings]) -> Answer | list[Answer]:
        """Answers a prompt, or each of a list of them in order, with the `n` answers to one prompt side by side.

        A text is a user's message to the chat template. With `raw`, or without a template, it is continued as it is.
        """
        prompts, is_one = _listed(prompt)
        return self._answer([{"prompt": one} for one in prompts], is_one, settings, raw=raw)

    @overload
    def chat(self, messages: Sequence[Message], **settings: Unpack[Settings]) -> Answer: ...
    @overload
    def chat(self, messages: Sequence[Sequence[Message]], **settings: Unpack[Settings]) -> list[Answer]: ...
    def chat(self, messages: Any, **settings: Unpack[Settings]) -> Answer | list[Answer]:
        """The next message of a conversation, or of each of a list of them. Reasoning and tool calls are set apart."""
        conversations, is_one = _listed(messages)
        return self._answer([{"messages": one} for one in conversations], is_one, settings)

    def stream(
        self, prompt: Prompt | Sequence[Message], *, raw: bool = False, **settings: Unpack[Settings]
    ) -> Generator[str, None, Answer]:
        """The `text` of `generate` or `chat`, in pieces as they come. To close or drop the iterator ends the answer."""
        prompt = _plain(prompt)
        is_chat = not isinstance(prompt, str) and any(isinstance(item, Mapping) for item in prompt)
        _refuse_choices(settings)
        row = {"messages" if is_chat else "prompt": prompt}
        with contextlib.closing(self._run([row], settings, raw=raw, streams=True)) as news:
            while isinstance(piece := next(news)[1], str):
                yield piece
            return piece

    @overload
    def score(  # type: ignore[overload-overlap]
        self, prompt: Prompt | Sequence[Message], continuation: Prompt, *, raw: bool = ..., **settings: Unpack[Settings]
    ) -> Answer: ...
    @overload
    def score(
        self,
        prompt: Prompt | Sequence[Message] | Sequence[Prompt | Sequence[Message]],
        continuation: Sequence[Prompt],
        *,
        raw: bool = ...,
        **settings: Unpack[Settings],
    ) -> list[Answer]: ...
    def score(
        self, prompt: Any, continuation: Any, *, raw: bool = False, **settings: Unpack[Settings]
    ) -> Answer | list[Answer]:
        """The `logprobs` of a given answer. Several answers go with one prompt, or with a prompt each."""
        (prompts, is_shared), (answers, is_one) = _listed(prompt), _listed(continuation)
        if not is_shared and (is_one or len(prompts) != len(answers)):
            raise ValueError("a list of prompts needs a list of as many continuations")
        pairs = zip(itertools.cycle(prompts), answers)
        rows = [{"prompt": one, "continuation" if isinstance(more, str) else "tokens": more} for one, more in pairs]
        return self._answer(rows, is_one, settings, raw=raw, scores=True)

    def statistics(self) -> Statistics:
        with _translated():
            statistics: Statistics = json.loads(self._engine.statistics())
        return statistics

    def close(self) -> None:
        """Frees the model's memory now, as dropping the last reference to it would."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _answer(
        self, rows: Sequence[Mapping[str, Any]], is_one: bool, settings: Settings, **how: bool
    ) -> Answer | list[Answer]:
        if is_one:
            _refuse_choices(settings)
        with contextlib.closing(self._run(rows, settings, **how)) as news:
            answers = {number: answer for number, answer in news if isinstance(answer, Answer)}
        return answers[0] if is_one else [answers[number] for number in sorted(answers)]

    def _run(
        self,
        rows: Iterable[Mapping[str, Any]],
        settings: Settings,
        *,
        raw: bool = False,
        scores: bool = False,
        streams: bool = False,
    ) -> Generator[tuple[int, str | Answer]]:
        """Pieces of text and whole answers, each with its answer's number. However this ends, nothing stays queued."""
        given = {key: value for key, value in settings.items() if value is not None}
        if isinstance(biases := given.get("logit_bias"), Mapping):
            given["logit_bias"] = {_plain(token): bias for token, bias in biases.items()}
        call, shared, waiting = next(_calls), {"seed": secrets.randbits(63)} | given, 0
        try:
            for number, row in enumerate(rows):
                try:
                    text = json.dumps(shared | dict(row), default=_to_json, allow_nan=False)
                    with _translated():
                        waiting += self._engine.add(call, text, raw, scores)
                except ValueError as error:
                    error.add_note(f"in prompt {number}")
                    raise
            while waiting:
                with _translated():
                    news = json.loads(self._engine.poll(call, streams))
                for number, item in news:
                    waiting -= not isinstance(item, str)
                    yield number, item if isinstance(item, str) else _answer_of(item)
        finally:
            self._engine.end(call)


def _answer_of(fields: dict[str, Any]) -> Answer:
    del fields["finished"]
    fields["top_logprobs"] = [dict(pairs) for pairs in fields.get("top_logprobs", [])]
    return Answer(**fields)


def _refuse_choices(settings: Settings) -> None:
    if settings.get("n") not in (None, 1):
        raise ValueError("n gives a list of answers, and this call gives one; pass a list of prompts, even of one")


def _plain(value: Any) -> Any:
    """The arrays of NumPy and PyTorch, and their numbers, as Python's own."""
    return value.tolist() if hasattr(value, "tolist") else value


def _to_json(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"a {type(value).__name__} has no place in a prompt or its settings")


def _listed(prompts: Any) -> tuple[list[Any], bool]:
    """The prompts, and whether they were given as a single one: a text, or a list of token ids or of messages."""
    if isinstance(prompts, bytes | Mapping):
        raise TypeError(f"a prompt is a str or a list, not a {type(prompts).__name__}")
    if isinstance(prompts, str):
        return [prompts], True
    items = [_plain(item) for item in _plain(prompts)]
    is_one = bool(items) and isinstance(items[0], int | Mapping)
    return [items] if is_one else items, is_one


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    """Around a native call: its failure becomes a `NibbleError`, and its warnings Python's."""
    try:
        yield
    except RuntimeError as error:
        raise NibbleError(str(error)) from None
    finally:
        for message in _native().take_warnings():
            warnings.warn(message, RuntimeWarning, stacklevel=2)


def _ort_package() -> Path:
    """Its folder. It is not imported, as only its C library is needed."""
    spec = importlib.util.find_spec("onnxruntime")
    if not spec or not spec.origin:
        raise NibbleError(f"ONNX Runtime is not installed; {ORT_CURE}")
    return Path(spec.origin).parent


@functools.cache
def _native() -> ModuleType:
    """Loaded by its path, so that a checkout finds it where cargo puts it."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    loader = importlib.machinery.ExtensionFileLoader(f"{__package__}._native", str(built_file("libnibble_python.so")))
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(loader.name, loader, origin=loader.path))
    loader.exec_module(module)
    return module
