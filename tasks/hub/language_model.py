"""`LanguageModel`: next-token prediction on packed documents, from a pretrained decoder."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gin
import numpy as np
import tensorflow as tf

from data_io.base import json_values
from data_io.base.errors import UserError, abridged
from data_io.base.typed import NonNegativeInt, PositiveInt
from data_io.packing.documents import PROMPT, TEXT
from data_io.schema import Example, Schema
from data_io.sequences.options import SEGMENT_IDS, Packing, Tokenization
from data_io.sources.source import Source
from tasks.base import Task, without_the_model
from tasks.exhibits import Exhibit, Table
from tasks.hub.packed_decoder import NextTokenModel
from tasks.hub.pretrained import Pretrained, digest_of_tokenizer, in_a_graph, keras_hub
from tasks.objectives import Weighted
from tasks.protocols import (
    DataPreferences,
    Exporting,
    Observed,
    PerExample,
    Reporting,
    Resummarize,
    Starting,
)

_SAMPLES = 3
_PROMPT_TOKENS = 16  # Of a text that is no answer.
_SAMPLED_TOKENS = 24


@gin.configurable
@dataclasses.dataclass
class LanguageModel(Task, DataPreferences, Starting, Reporting, Exporting):
    """Learns each token of a text from those before it. A prompt is read, and not learned.

    Attributes:
        pretrained: A Hugging Face name or a folder, with a decoder such as GPT-2 or Qwen.
        sequence_length: The number of tokens in a row.
        lora_rank: The rank of the adapters on attention's queries and values, which are then all
            that is trained. With 0, every weight is.
    """

    pretrained: str = "distilbert/distilgpt2"
    sequence_length: PositiveInt = 256
    lora_rank: NonNegativeInt = 0

    monitor = "perplexity"
    vectorized = True
    reads_columns = False
    reads_documents = True
    rebuilds_frozen_weights = True

    # The data.

    def fields(self, schema: Schema) -> Sequence[str]:
        if TEXT not in schema.fields:
            raise UserError(
                f"This recipe needs .txt or .jsonl files. The data has {abridged(schema.fields)}."
            )
        return [name for name in (PROMPT, TEXT) if name in schema.fields]

    def sequences(self) -> Packing:
        return Packing(self.sequence_length, self._tokenization)

    @functools.cached_property
    def _tokenizer(self) -> Any:
        return Pretrained(self.pretrained).load("a tokenizer", keras_hub().tokenizers.Tokenizer)

    @functools.cached_property
    def _tokenization(self) -> Tokenization:
        encode, digest = _text_encoder(Pretrained(self.pretrained), self._tokenizer)
        end = self._tokenizer.end_token_id
        start = getattr(self._tokenizer, "start_token_id", None)
        start = end if start is None else start

        def tokenize(documents: Example) -> dict[str, list[list[int]]]:
            texts = encode(documents[TEXT])
            prompts = encode(documents[PROMPT]) if PROMPT in documents else [[]] * len(texts)
            pairs = list(zip(prompts, texts, strict=True))
            # The targets are made now, so that no token is lost where a document is cut.
            return {
                "token_ids": [[start, *prompt, *text] for prompt, text in pairs],
                "next_token_ids": [[*prompt, *text, end] for prompt, text in pairs],
                "is_learned": [[0] * len(prompt) + [1] * (len(text) + 1) for prompt, text in pairs],
            }

        return Tokenization(["token_ids", "next_token_ids", "is_learned"], tokenize, digest)

    def preprocess(self, example: Example, seed: tf.Tensor | None) -> tuple[Any, Any]:
        names = ("token_ids", "next_token_ids", SEGMENT_IDS)
        return {name: example[name] for name in names}, tf.cast(example["is_learned"], tf.float32)

    # The model and its loss.

    def build_model(self) -> NextTokenModel:
        backbone = Pretrained(self.pretrained).backbone()
        if set(backbone.input) != {"token_ids", "padding_mask"}:
            raise UserError(
                f"'{self.pretrained}' is not a causal language model. Change PRETRAINED."
            )
        longest = getattr(backbone, "max_sequence_length", self.sequence_length)
        if self.sequence_length > longest:
            raise UserError(f"'{self.pretrained}' takes {longest:,} tokens. Lower SEQUENCE_LENGTH.")
        if self.lora_rank:
            backbone.enable_lora(self.lora_rank)
            for weight in backbone.trainable_weights:  # KerasHub would train the biases too.
                weight.trainable = "lora" in weight.name
        self._model = NextTokenModel(backbone)
        return self._model

    def identity(self) -> Mapping[str, Any]:
        return {"LORA_RANK": self.lora_rank}

    def losses(self, targets: tf.Tensor, outputs: PerExample) -> PerExample:
        return {"cross_entropy": Weighted(outputs["losses"], targets)}

    # Evaluation, the report and the export.

    def observe(self, targets: tf.Tensor, outputs: PerExample) -> PerExample:
        return {
            "total_loss": tf.reduce_sum(outputs["losses"] * targets, axis=1),
            "tokens": tf.math.count_nonzero(targets, axis=1),
        }

    @without_the_model
    def summarize(self, observed: Observed, source: Source | None) -> Mapping[str, Any]:
        tokens = int(observed["tokens"].sum())
        return {**_perplexity(observed, np.ones(len(observed["tokens"]))), "tokens": tokens}

    def resummarizer(self, observed: Observed, source: Source | None) -> Resummarize:
        return functools.partial(_perplexity, observed)

    def exhibits(self, observed: Observed, source: Source | None) -> Sequence[Exhibit]:
        if source is None:
            return []
        indexes = np.unique(np.linspace(0, len(source) - 1, _SAMPLES, dtype=int))
        prompts, truths = zip(*map(_prompt_and_truth, source.examples(indexes)), strict=True)
        count = min(_SAMPLED_TOKENS, self.sequence_length // 2)
        prompts = tuple(prompt[count - self.sequence_length :] for prompt in prompts)
        continuations = self._model.continue_greedily(list(prompts), count)
        rows = [
            list(map(self._to_text, texts))
            for texts in zip(prompts, continuations, truths, strict=True)
        ]
        header = ["Prompt", "The model's likeliest tokens", "The validation text"]
        return [Table("Samples", header, rows)]

    def _to_text(self, token_ids: list[int]) -> str:
        """Leaves out a first token that starts a text, and all from the token that ends it."""
        end = self._tokenizer.end_token_id
        if token_ids[:1] in ([end], [getattr(self._tokenizer, "start_token_id", end)]):
            token_ids = token_ids[1:]
        if end in token_ids:
            token_ids = token_ids[: token_ids.index(end)]
        return str(self._tokenizer.detokenize(token_ids)) if token_ids else ""

    def write_export(self, model: NextTokenModel, folder: str) -> None:
        """Writes a preset of KerasHub, in which any adapters are merged into the weights."""
        model.backbone.save_to_preset(folder)
        self._tokenizer.save_to_preset(folder)


def _text_encoder(
    pretrained: Pretrained, tokenizer: Any
) -> tuple[Callable[[tf.Tensor], list[list[int]]], str]:
    """Returns a function from texts to token ids, and a digest of it.

    A model in Hugging Face's format has its own tokenizer, which is exact and far faster.
    """
    own = pretrained.json_file("tokenizer.json")
    if "model" not in own:
        tokenize = in_a_graph(tokenizer.tokenize)
        return lambda texts: tokenize(texts).to_list(), digest_of_tokenizer(tokenizer)

    import tokenizers

    fast = tokenizers.Tokenizer.from_file(str(pretrained.file("tokenizer.json")))
    fast.no_truncation()
    fast.no_padding()

    def encode(texts: tf.Tensor) -> list[list[int]]:
        decoded = [text.decode(errors="replace") for text in texts.numpy()]
        return [each.ids for each in fast.encode_batch_fast(decoded, add_special_tokens=False)]

    return encode, json_values.json_digest(own)


def _prompt_and_truth(row: Example) -> tuple[list[int], list[int]]:
    """Cuts a row's first segment at the end of its prompt, or else after a few tokens."""
    is_first = row[SEGMENT_IDS] == 1
    prompt_length = int(np.argmax(row["is_learned"][is_first])) or _PROMPT_TOKENS
    prompt = row["token_ids"][is_first][: prompt_length + 1]
    truth = row["next_token_ids"][is_first][len(prompt) - 1 :][:_SAMPLED_TOKENS]
    return prompt.tolist(), truth.tolist()


def _perplexity(observed: Observed, repeats: np.ndarray) -> dict[str, float]:
    tokens = max(1.0, repeats @ observed["tokens"])
    return {"perplexity": float(np.exp(repeats @ observed["total_loss"].astype(float) / tokens))}
