"""A run's parts on a test bench: each can be timed alone, or with something changed."""

import dataclasses
import math
import tempfile
from typing import Any

import numpy as np
import tensorflow as tf

from data_io import images, pipeline
from data_io.base.errors import Faults
from data_io.base.graphs import untuned
from data_io.base.splits import TRAIN
from data_io.order import Order
from data_io.packing.pack import PackOptions, pack
from data_io.schema import IMAGE
from data_io.sources import holdout
from data_io.sources.source import Source
from data_io.sources.tfrecord import examples, packed
from trainer.engine.input.feeding import distribute, on_one_host
from trainer.jobs.diagnose import timing
from trainer.jobs.setup.assembly import Assembly

_SAMPLE_EXAMPLES, _SAMPLE_BYTES = 128, 64 << 20


class Bench:
    def __init__(self, parts: Assembly, seconds: float, scratch: str) -> None:
        self.parts, self.seconds, self._scratch = parts, seconds, scratch
        self.source = parts.feed.source
        self._trainer = parts.trainer()
        self._samples: dict[PackOptions, Source] = {}

    @property
    def has_encoded_images(self) -> bool:
        image = None if self.source is None else self.source.schema.fields.get(IMAGE)
        return bool(image and image.dtype == "string")

    def plan(self, source: Source | None = None, **options: Any) -> pipeline.Plan:
        """The run's plan with other input options, or over a sample that is held in memory."""
        plan = self.parts.plan()
        if source is not None:
            plan = dataclasses.replace(plan, source=source, order=Order(len(source), plan.seed))
            options["cache_bytes"] = self._cache_for(source)
        return dataclasses.replace(plan, options=dataclasses.replace(plan.options, **options))

    def _cache_for(self, sample: Source) -> int:
        """Its records, and its share of the whole set's room for decoded images."""
        assert self.source is not None
        stored, share = len(sample) * sample.example_bytes, len(sample) / len(self.source)
        return math.ceil(max(stored, self.parts.settings.input.cache_bytes * share))

    def batches(self, plan: pipeline.Plan) -> tf.data.Dataset:
        return on_one_host(self.parts.task, plan)

    def input_alone(self, plan: pipeline.Plan, share: float = 1.0) -> timing.Speed:
        return timing.of_dataset(self.batches(plan), plan.batch_size, self.seconds * share)

    def reading(self, fields: bool = False, **options: Any) -> float:
        """Storage alone, or with the parsing of its fields."""
        assert self.source is not None
        source = self.source if fields or self.source.needs_python else self.source.select([])
        return timing.of_reading(
            dataclasses.replace(self.plan(**options), source=source), self.seconds / 3
        )

    def step_alone(self) -> float:
        strategy, batch = self.parts.cluster.strategy, next(iter(self.batches(self.plan())))
        cached = untuned(tf.data.Dataset.from_tensors(batch).repeat())
        return self._train_on(strategy.distribute_datasets_from_function(lambda _: cached))

    def together(self, plan: pipeline.Plan) -> float:
        return self._train_on(distribute(self.parts.cluster.strategy, self.parts.task, plan))

    def _train_on(self, dataset: Any) -> float:
        self._trainer.train_dataset = dataset
        rate = timing.of_trainer(self._trainer, self.parts.settings.global_batch_size, self.seconds)
        self._trainer.end_input()  # Or it would fill its buffers during the next measurement.
        return rate

    def sample(self, max_side: int | None = None, decoded: bool = False) -> Source:
        """A few of the run's examples, stored as `pack` would with these options."""
        assert self.source is not None
        options = PackOptions(max_side, decoded, holdout=0)
        if options not in self._samples:
            folder = tempfile.mkdtemp(dir=self._scratch)
            if options == PackOptions(holdout=0):
                self._write_sample(self.source, folder)
            else:
                pack({TRAIN: self.sample()}, folder, options, Faults())
            self._samples[options] = packed.open_packed(folder)[0][TRAIN]
        return self._samples[options]

    def sizes(self) -> np.ndarray:
        """The (width, height) of each image of the sample."""
        return np.array([images.open_header(e[IMAGE]).size for e in self.sample().examples()])

    @staticmethod
    def _write_sample(source: Source, folder: str) -> None:
        count = min(len(source), _SAMPLE_EXAMPLES, source.examples_in(_SAMPLE_BYTES))
        chosen = source.examples(np.sort(holdout.shuffled(len(source), count)))
        schema = source.stored_schema
        records = (packed.to_record(examples.values_of(example, schema)) for example in chosen)
        with packed.packing_into(folder) as manifest:
            manifest["splits"][TRAIN] = packed.write_split(folder, TRAIN, schema, records, count)
