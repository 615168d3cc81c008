"""A test bench for a run: its input and its step can be timed alone, together, or with changes."""

import dataclasses
import itertools
import math
import tempfile
from typing import Any

import numpy as np
import tensorflow as tf

from data_io import pipeline
from data_io.base.errors import Faults
from data_io.base.graphs import without_autotuning
from data_io.base.splits import TRAIN
from data_io.images import image_files
from data_io.order import Bucketed, Order
from data_io.packing.pack import PackOptions, pack
from data_io.schema import IMAGE
from data_io.sources import protocols, sizes, subsets
from data_io.sources.source import Source
from data_io.sources.tfrecord import examples, packed
from trainer.engine.input.feeding import distribute, on_one_host
from trainer.jobs.diagnose import timing
from trainer.jobs.setup.assembly import Assembly

_BATCHES_OF_BUCKETS = 100
_MAX_SAMPLE_EXAMPLES = 128
_MAX_SAMPLE_BYTES = 64 << 20


class Bench:
    """Times the parts of one run. Every rate is in examples per second.

    Attributes:
        assembly: The run. Timing it trains its weights.
        seconds: About how long a full measurement takes.
        scratch: A folder for samples of the data, which the caller deletes.
        source: The training data, or None if the task reads its own.
    """

    def __init__(self, assembly: Assembly, seconds: float, scratch: str) -> None:
        self.assembly = assembly
        self.seconds = seconds
        self.scratch = scratch
        self.source = assembly.training_input.source
        self._trainer = assembly.trainer()
        self._samples: dict[PackOptions, Source] = {}

    # The input to time.

    def plan(self, sample: Source | None = None, **input_options: Any) -> pipeline.Plan:
        """The run's plan with other input options, or over a `sample` that is held in memory."""
        plan = self.assembly.plan()
        if sample is not None:
            plan = dataclasses.replace(plan, source=sample, order=Order(len(sample), plan.seed))
            input_options.setdefault("cache_bytes", self._cache_bytes_for(sample))
        return dataclasses.replace(plan, options=dataclasses.replace(plan.options, **input_options))

    def _cache_bytes_for(self, sample: Source) -> int:
        """Room for the sample's records, and its fraction of the run's room for decoded images."""
        assert self.source is not None
        stored_bytes = len(sample) * sample.example_bytes
        fraction = len(sample) / len(self.source)
        return math.ceil(max(stored_bytes, self.assembly.settings.input.cache_bytes * fraction))

    def batches(self, plan: pipeline.Plan) -> tf.data.Dataset:
        return on_one_host(self.assembly.task, plan)

    # Measurements.

    def input_speed(self, plan: pipeline.Plan, time_fraction: float = 1.0) -> timing.Speed:
        """Times the whole input pipeline with no model, for a fraction of `seconds`."""
        seconds = self.seconds * time_fraction
        return timing.dataset_speed(self.batches(plan), plan.batch_size, seconds)

    def storage_rate(self, **input_options: Any) -> float:
        """Times reading alone, and parses no field where the format allows that."""
        assert self.source is not None
        source = self.source if self.source.needs_python else self.source.select([])
        plan = dataclasses.replace(self.plan(**input_options), source=source)
        return timing.reading_rate(plan, self.seconds / 3)

    def step_rate(self) -> float:
        """Times training on a batch that is already in memory, or on many if their lengths vary."""
        count = _BATCHES_OF_BUCKETS if isinstance(self.assembly.order, Bucketed) else 1
        batches = list(itertools.islice(self.batches(self.plan()), count))
        stacked = tf.nest.map_structure(lambda *values: tf.stack(values), *batches)
        repeated = without_autotuning(tf.data.Dataset.from_tensor_slices(stacked).cache().repeat())
        strategy = self.assembly.cluster.strategy
        return self._train_on(strategy.distribute_datasets_from_function(lambda _: repeated))

    def training_rate(self, plan: pipeline.Plan) -> float:
        """Times the input and the step together."""
        return self._train_on(distribute(self.assembly.cluster.strategy, self.assembly.task, plan))

    def _train_on(self, dataset: Any) -> float:
        self._trainer.train_dataset = dataset
        batch_size = self.assembly.settings.global_batch_size
        rate = timing.training_rate(self._trainer, batch_size, self.seconds)
        # An input that is left running fills its buffers during the next measurement.
        self._trainer.end_input()
        return rate

    # Samples of the data.

    @property
    def has_encoded_images(self) -> bool:
        field = None if self.source is None else self.source.schema.fields.get(IMAGE)
        return bool(field and field.dtype == "string")

    def sample(self, max_side: int | None = None, *, decoded: bool = False) -> Source:
        """A few of the run's examples, stored as `pack` would with these options."""
        assert self.source is not None
        options = PackOptions(max_side, decoded, holdout=0)
        if options not in self._samples:
            folder = tempfile.mkdtemp(dir=self.scratch)
            if options == PackOptions(holdout=0):
                _write_sample(self.source, folder)
            else:
                pack({TRAIN: self.sample()}, folder, options, Faults())
            self._samples[options] = packed.open_packed(folder)[0][TRAIN]
        return self._samples[options]

    def image_sizes(self) -> np.ndarray:
        """The (width, height) of each image of the sample."""
        headers = (image_files.open_header(example[IMAGE]) for example in self.sample().examples())
        return np.array([header.size for header in headers])


def _write_sample(source: Source, folder: str) -> None:
    """Writes a few random examples as packed records, with their images as they are stored."""
    count = min(len(source), _MAX_SAMPLE_EXAMPLES, sizes.examples_in(source, _MAX_SAMPLE_BYTES))
    chunks = source.scan(np.sort(subsets.shuffled_indexes(len(source), count)))
    schema = protocols.stored_schema(source)
    rows = (values for _, chunk in chunks for values in examples.to_values(chunk, schema))
    records = map(packed.to_record, rows)
    with packed.packing_into(folder) as manifest:
        manifest["splits"][TRAIN] = packed.write_split(folder, TRAIN, schema, records, count)
