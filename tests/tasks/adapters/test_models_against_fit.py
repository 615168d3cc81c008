"""Models as users write them get the weights, the loss and the predictions that Keras gives."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import tf_keras

import tasks
import trainer
from data_io.sources.arrays.source import ArraySource
from tests import samples

ROWS, STEPS = 16, 6  # The data is one batch.
SETTINGS = trainer.Settings(STEPS, global_batch_size=ROWS, data=trainer.DataOptions(holdout=0))
RNG = np.random.default_rng(0)
NUMBERS = RNG.normal(2, 3, (ROWS, 4)).astype("float32")
PRICES = RNG.normal(size=(ROWS, 1)).astype("float32")
KINDS = RNG.integers(0, 3, ROWS)
WEIGHTS = RNG.uniform(0.2, 2, ROWS).astype("float32")
TOKENS = RNG.integers(1, 9, (ROWS, 5)) * (np.arange(5) < RNG.integers(1, 6, (ROWS, 1)))
PIXELS = RNG.integers(0, 256, (ROWS, 8, 8, 3), "uint8")
TABLE = pd.DataFrame(
    {
        "shop": RNG.choice([11, 205, 3007], ROWS),
        "user": 2**40 + RNG.integers(0, 1000, ROWS),
        "weekday": RNG.integers(0, 7, ROWS),
        "age": RNG.uniform(18, 80, ROWS).round(),
        "bought": RNG.integers(0, 2, ROWS),
    }
)


@dataclasses.dataclass
class Case:
    """`x`, `y` and `sample_weight` name the data's fields, in the structure that `fit` takes."""

    build: Callable[[], Any]
    data: Any
    x: Any = "x"
    y: Any = "y"
    sample_weight: Any = None
    tolerance: float = 1e-5
    # Some optimizers treat a sparse gradient otherwise than the dense sum of virtual batches.
    virtual_batch_size: int | None = None

    def task(self):
        return tasks.from_keras(self.build, self.x, self.y, self.sample_weight)

    def arrays(self, names):
        return names and tf.nest.map_structure(lambda name: np.asarray(self.data[name]), names)

    def for_keras(self):
        given = {name: self.arrays(getattr(self, name)) for name in ("x", "y", "sample_weight")}
        return given | {"batch_size": ROWS, "verbose": 0}


def fitted_by_keras(case):
    for library in (tf_keras, keras):
        library.utils.set_random_seed(SETTINGS.seed)
    try:
        model = case.build()
        # In bfloat16, even the order within a batch shows in the weights.
        order = ArraySource.from_memory({"x": NUMBERS}).order(SETTINGS.seed)
        rows = order.indexes(tf.range(ROWS * STEPS, dtype=tf.int64)).numpy()
        in_order = {name: np.asarray(values)[rows] for name, values in case.data.items()}
        model.fit(**dataclasses.replace(case, data=in_order).for_keras(), shuffle=False)
    finally:
        for library in (tf_keras, keras):
            library.mixed_precision.set_global_policy("float32")
    return model


def weights_of(model):
    """tf_keras lists among them a subclassed model's metrics, and its lookup tables."""
    of_metrics = {id(variable) for metric in model.metrics for variable in metric.variables}
    variables = (x for x in model.weights if isinstance(x, tf.Variable | keras.Variable))
    return [variable.numpy() for variable in variables if id(variable) not in of_metrics]


def assert_close(found, expected, tolerance):
    for ours, theirs in zip(found, expected, strict=True):
        ours, theirs = np.asarray(ours).astype(float), np.asarray(theirs).astype(float)
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)


def served(export, case):
    """The export's predictions, by stock TensorFlow."""
    loaded = tf.saved_model.load(str(export))
    signature = loaded.signatures["serving_default"]
    specs = signature.structured_input_signature[1]
    return signature(**{x: tf.cast(case.arrays(x), spec.dtype) for x, spec in specs.items()})


def assert_as_under_fit(case, folder):
    reference = fitted_by_keras(case)
    settings = dataclasses.replace(SETTINGS, virtual_batch_size=case.virtual_batch_size)
    model = trainer.train(case.task(), case.data, folder / "run", settings).model
    assert_close(weights_of(model), weights_of(reference), case.tolerance)

    loss = reference.evaluate(**case.for_keras(), return_dict=True)["loss"]
    scores = trainer.evaluate(case.task(), folder / "run", case.data)
    assert_close([scores["loss"]], [loss], case.tolerance)

    trainer.export(case.task(), folder / "run", folder / "export")
    expected = reference.predict(case.arrays(case.x), verbose=0)
    found = served(folder / "export", case)
    if isinstance(expected, list):
        expected = dict(zip(reference.output_names, expected, strict=True))
    assert_close(tf.nest.flatten(found), tf.nest.flatten(expected), case.tolerance)


def table_with_lookups(library, folder):
    """A DataFrame's integer columns, through each kind of categorical preprocessing."""

    def build():
        layers = library.layers
        inputs = {x: library.Input([1], name=x, dtype="int64") for x in ("shop", "user", "weekday")}
        inputs["age"] = library.Input([1], name="age")
        shops = layers.IntegerLookup(output_mode="one_hot")
        shops.adapt(TABLE[["shop"]].to_numpy())
        ages = layers.Discretization(num_bins=4, output_mode="one_hot")
        ages.adapt(TABLE[["age"]].to_numpy())
        features = [
            shops(inputs["shop"]),
            ages(inputs["age"]),
            layers.Flatten()(layers.Embedding(8, 3)(layers.Hashing(8)(inputs["user"]))),
            layers.CategoryEncoding(7, "one_hot")(inputs["weekday"]),
        ]
        model = library.Model(inputs, layers.Dense(1, "sigmoid")(layers.Concatenate()(features)))
        model.compile(library.optimizers.Adagrad(0.1), "binary_crossentropy", metrics=["AUC"])
        return model

    inputs = {x: x for x in ("shop", "user", "weekday", "age")}
    return Case(build, TABLE, inputs, "bought", virtual_batch_size=ROWS)


def masked_bidirectional_rnn(library, folder):
    """With a schedule, and clipping by the global norm."""

    def build():
        layers = library.layers
        model = library.Sequential(
            [
                library.Input([None], dtype="int32"),
                layers.Embedding(9, 4, mask_zero=True),
                layers.Bidirectional(layers.GRU(3)),
                layers.Dense(3),
            ]
        )
        rate = library.optimizers.schedules.ExponentialDecay(0.05, 2, 0.5, staircase=True)
        loss = library.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(library.optimizers.Adam(rate, global_clipnorm=0.1), loss)
        return model

    return Case(build, {"x": TOKENS, "y": KINDS}, virtual_batch_size=ROWS)


def tied_language_model(library, folder):
    """Its embedding is its output layer too, and is excluded from weight decay."""

    class Tied(library.Model):
        def __init__(self):
            super().__init__()
            self.embedding = library.layers.Embedding(9, 4, name="words")
            self.attention = library.layers.MultiHeadAttention(2, 2)
            self.norm = library.layers.LayerNormalization()

        def call(self, tokens):
            hidden = self.embedding(tokens)
            hidden = self.norm(hidden + self.attention(hidden, hidden, use_causal_mask=True))
            return tf.einsum("btd,vd->btv", hidden, tf.convert_to_tensor(self.embedding.embeddings))

    def build():
        model = Tied()
        optimizer = library.optimizers.AdamW(0.01, weight_decay=0.5, epsilon=1e-3)
        optimizer.exclude_from_weight_decay(var_names=["embeddings", "gamma"])
        model.compile(optimizer, library.losses.SparseCategoricalCrossentropy(from_logits=True))
        return model

    return Case(build, {"x": TOKENS, "y": np.roll(TOKENS, -1, axis=1)})


def compiled_in_a_file(library, folder, name="model.keras"):
    """Saved with its optimizer, and loaded to be trained."""
    layers = library.layers
    model = library.Sequential([library.Input([4]), layers.Dense(5, "tanh"), layers.Dense(1)])
    model.compile(library.optimizers.RMSprop(0.01, momentum=0.5), library.losses.Huber())
    model.save(path := str(folder / name))
    return Case(lambda: library.models.load_model(path), {"x": NUMBERS, "y": PRICES})


def frozen_base_with_normalization(library, folder):
    """Transfer learning from uint8 images, under a head that has a constraint."""

    def build():
        layers = library.layers
        scale = layers.Normalization()
        scale.adapt(PIXELS.astype("float32"))
        parts = [scale, layers.Conv2D(4, 3), layers.BatchNormalization(), layers.ReLU()]
        base = library.Sequential([library.Input([8, 8, 3]), *parts])
        base.trainable = False
        images = library.Input([8, 8, 3])
        pooled = layers.GlobalAveragePooling2D()(base(images, training=False))
        head = layers.Dense(3, "softmax", kernel_constraint=library.constraints.MaxNorm(0.5))
        model = library.Model(images, head(pooled))
        optimizer = library.optimizers.SGD(0.1, 0.9, nesterov=True)
        model.compile(optimizer, "sparse_categorical_crossentropy")
        return model

    return Case(build, {"x": PIXELS, "y": KINDS})


def weighted_dict_outputs(library, folder):
    """From float64 and boolean inputs, with loss weights, and sample weights for each output."""

    def build():
        layers = library.layers
        sizes = library.Input([4], name="sizes", dtype="float64")
        is_new = library.Input([1], name="is_new", dtype="bool")
        as_number = layers.Lambda(lambda x: tf.cast(x, tf.float32), output_shape=(1,))
        hidden = layers.Concatenate()([layers.Dense(4, "tanh")(sizes), as_number(is_new)])
        heads = {
            "price": layers.Dense(1, name="price")(hidden),
            "kind": layers.Dense(3, "softmax", name="kind")(hidden),
        }
        model = library.Model([sizes, is_new], heads)
        losses = {"price": "mae", "kind": "sparse_categorical_crossentropy"}
        model.compile("adamax", losses, loss_weights={"price": 0.2, "kind": 3.0})
        return model

    data = {"sizes": NUMBERS.astype("float64"), "is_new": PRICES > 0, "eur": PRICES, "kind": KINDS}
    data |= {"trust": WEIGHTS, "rarity": 1 / WEIGHTS}
    targets, weights = {"price": "eur", "kind": "kind"}, {"price": "trust", "kind": "rarity"}
    return Case(build, data, ["sizes", "is_new"], targets, weights)


def with_loss_scale_optimizer(library, folder):
    """As the mixed precision guide has it for a loop of one's own."""

    def build():
        library.mixed_precision.set_global_policy("mixed_float16")
        layers = library.layers
        parts = [layers.Dense(8, "tanh"), layers.Dense(1, dtype="float32")]
        model = library.Sequential([library.Input([4]), *parts])
        optimizer = library.optimizers.SGD(0.05, clipvalue=0.5)
        model.compile(
            library.mixed_precision.LossScaleOptimizer(optimizer, initial_scale=128), "mse"
        )
        return model

    return Case(build, {"x": NUMBERS, "y": PRICES}, tolerance=2e-3)


def bfloat16_convolutions(library, folder):
    def build():
        library.mixed_precision.set_global_policy("mixed_bfloat16")
        layers = library.layers
        model = library.Sequential(
            [
                library.Input([8, 8, 3]),
                layers.Rescaling(1 / 255),
                layers.SeparableConv2D(4, 3, activation="relu"),
                layers.Flatten(),
                layers.Dense(3),
                layers.Softmax(dtype="float32"),
            ]
        )
        model.compile(library.optimizers.SGD(0.1), "sparse_categorical_crossentropy")
        return model

    return Case(build, {"x": PIXELS, "y": KINDS}, tolerance=2e-3)


def distiller(library, folder):
    """Subclassed, with a frozen teacher, and steps and a loss tracker of its own."""

    class Distiller(library.Model):
        def __init__(self):
            super().__init__()
            layers = library.layers
            self.teacher = library.Sequential([library.Input([4]), layers.Dense(3)])
            self.student = library.Sequential([library.Input([4]), layers.Dense(3)])
            self.teacher.trainable = False
            self.tracker = library.metrics.Mean("loss")

        @property
        def metrics(self):
            return [self.tracker]

        def call(self, x):
            return self.student(x)

        def distillation_loss(self, x, y):
            logits, soft = self.student(x), tf.nn.softmax(self.teacher(x) / 2)
            hard = library.losses.sparse_categorical_crossentropy(y, logits, from_logits=True)
            return tf.reduce_mean(hard + tf.nn.softmax_cross_entropy_with_logits(soft, logits / 2))

        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = self.distillation_loss(*data)
            weights = self.student.trainable_variables
            self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
            self.tracker.update_state(loss)
            return {"loss": self.tracker.result()}

        def test_step(self, data):
            self.tracker.update_state(self.distillation_loss(*data))
            return {"loss": self.tracker.result()}

    def build():
        model = Distiller()
        model.compile(library.optimizers.Adam(0.02, amsgrad=True))
        return model

    return Case(build, {"x": NUMBERS, "y": KINDS})


def autoencoder_with_add_loss(library, folder):
    """It has no targets and no compiled loss."""

    class Reconstruction(library.layers.Layer):
        def call(self, original, rebuilt):
            self.add_loss(tf.reduce_mean(tf.square(original - rebuilt)))
            return rebuilt

    def build():
        inputs = library.Input([4])
        code = library.layers.Dense(2, "tanh", activity_regularizer="l1")(inputs)
        model = library.Model(inputs, Reconstruction()(inputs, library.layers.Dense(4)(code)))
        model.compile(library.optimizers.Adadelta(1.0))
        return model

    return Case(build, {"x": NUMBERS}, y=None)


MODELS = {
    "keras_3-table_with_lookups": functools.partial(table_with_lookups, keras),
    "keras_3-masked_bidirectional_rnn": functools.partial(masked_bidirectional_rnn, keras),
    "keras_3-compiled_in_a_file": functools.partial(compiled_in_a_file, keras),
    "keras_3-weighted_dict_outputs": functools.partial(weighted_dict_outputs, keras),
    "keras_3-bfloat16_convolutions": functools.partial(bfloat16_convolutions, keras),
    "tf_keras-tied_language_model": functools.partial(tied_language_model, tf_keras),
    "tf_keras-frozen_base": functools.partial(frozen_base_with_normalization, tf_keras),
    "tf_keras-loss_scale_optimizer": functools.partial(with_loss_scale_optimizer, tf_keras),
    "tf_keras-distiller": functools.partial(distiller, tf_keras),
    "tf_keras-autoencoder": functools.partial(autoencoder_with_add_loss, tf_keras),
}
QUICK = ("keras_3-weighted_dict_outputs", "tf_keras-distiller")


@pytest.mark.parametrize("name", samples.only_quick(MODELS, *QUICK))
def test_a_model_trains_scores_and_predicts_as_in_keras(name, tmp_path):
    assert_as_under_fit(MODELS[name](tmp_path), tmp_path)


# What follows are the smallest models that show one way to differ from `fit`.


def small(library, optimizer="sgd", middle=()):
    model = library.Sequential([library.Input([4]), *middle, library.layers.Dense(1, name="last")])
    model.compile(optimizer, "mse")
    return model


def on_numbers(build, **options):
    return Case(build, {"x": NUMBERS, "y": PRICES}, **options)


def legacy_optimizer(library, folder):
    return on_numbers(lambda: small(library, library.optimizers.legacy.SGD(0.01, 0.9, decay=0.3)))


def legacy_optimizer_in_an_h5_file(library, folder):
    small(library, library.optimizers.legacy.Adam(0.03, 0.5)).save(path := str(folder / "model.h5"))
    return on_numbers(lambda: library.models.load_model(path))


def subclassed_on_table(library, column, encode):
    class OnTable(library.Model):
        def __init__(self):
            super().__init__()
            self.dense = library.layers.Dense(1)

        def call(self, columns):
            return self.dense(encode(columns[column])) + columns["age"][:, None] / 100

    def build():
        model = OnTable()
        model.compile(library.optimizers.SGD(0.5), "mse")
        return model

    return Case(build, TABLE, {column: column, "age": "age"}, "bought")


def undeclared_large_ids(library, folder):
    return subclassed_on_table(
        library, "user", lambda ids: tf.one_hot(tf.cast(ids % 7, "int32"), 7)
    )


def undeclared_small_integers(library, folder):
    return subclassed_on_table(library, "weekday", lambda days: tf.one_hot(days, 7))


def dict_for_a_list_of_inputs(library, folder):
    """The inputs are not in the order of their names."""

    def build():
        user, age = library.Input([1], name="user", dtype="int64"), library.Input([1], name="age")
        features = [library.layers.Hashing(8, output_mode="one_hot")(user), age / 100]
        price = library.layers.Dense(1)(library.layers.Concatenate()(features))
        model = library.Model([user, age], price)
        model.compile("sgd", "mse")
        return model

    return Case(build, TABLE, {"user": "user", "age": "age"}, "bought")


def lookup_that_rejects_zeros(library, folder):
    def build():
        shops = library.layers.IntegerLookup(
            vocabulary=[11, 205, 3007], num_oov_indices=0, output_mode="one_hot"
        )
        parts = [library.Input([1], dtype="int64"), shops, library.layers.Dense(1)]
        model = library.Sequential(parts)
        model.compile("sgd", "mse")
        return model

    return Case(build, TABLE, "shop", "bought")


def layer_with_a_metric(library, folder):
    class Watched(library.layers.Layer):
        def __init__(self):
            super().__init__()
            self.mean = library.metrics.Mean(name="activation")

        def call(self, x):
            self.mean.update_state(x)
            return x

    class Watching(library.Model):
        def __init__(self):
            super().__init__()
            self.watched, self.dense = Watched(), library.layers.Dense(1)

        def call(self, x):
            return self.dense(self.watched(x))

    def build():
        model = Watching()
        model.compile("sgd", "mse")
        return model

    return on_numbers(build)


def several_inputs_and_no_targets(library, folder):
    def build():
        x, price = library.Input([4], name="x"), library.Input([1], name="price")
        model = library.Model([x, price], library.layers.Dense(1)(x))
        model.add_loss(tf.reduce_mean(tf.square(model.output - price)))
        model.add_metric(tf.abs(model.output - price), name="error")
        model.compile("adam")
        return model

    return Case(build, {"x": NUMBERS, "price": PRICES}, ["x", "price"], None)


def step_that_scales_its_loss(library, folder):
    """At the usual first scale, its gradients would overflow."""

    class Scaling(library.Model):
        def train_step(self, data):
            x, y = data
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(tf.cast(self(x), tf.float32) - y))
                scaled = self.optimizer.get_scaled_loss(loss)
            gradients = self.optimizer.get_unscaled_gradients(tape.gradient(scaled, self.weights))
            self.optimizer.apply_gradients(zip(gradients, self.weights, strict=True))
            return {"loss": loss}

    def build():
        x = library.Input([4])
        model = Scaling(x, library.layers.Dense(1, dtype="mixed_float16")(x))
        wrapper = library.mixed_precision.LossScaleOptimizer
        model.compile(wrapper(library.optimizers.SGD(0.01), initial_scale=8), "mse")
        return model

    return on_numbers(build, tolerance=2e-3)


DETAILS = {
    f"{library.__name__}-{make.__name__}": functools.partial(make, library)
    for make, libraries in {
        table_with_lookups: [tf_keras],  # Its Discretization has a variable of no fixed shape.
        compiled_in_a_file: [tf_keras],
        legacy_optimizer: [tf_keras],
        legacy_optimizer_in_an_h5_file: [tf_keras],
        undeclared_large_ids: [keras, tf_keras],
        undeclared_small_integers: [keras],
        dict_for_a_list_of_inputs: [keras, tf_keras],
        lookup_that_rejects_zeros: [keras, tf_keras],
        layer_with_a_metric: [keras, tf_keras],
        several_inputs_and_no_targets: [tf_keras],
        step_that_scales_its_loss: [tf_keras],
    }.items()
    for library in libraries
}


@pytest.mark.long
@pytest.mark.parametrize("name", DETAILS)
def test_a_detail_is_as_under_fit(name, tmp_path):
    assert_as_under_fit(DETAILS[name](tmp_path), tmp_path)


@pytest.mark.long
def test_a_compute_loss_that_tf_keras_does_not_log_is_the_loss(tmp_path):
    class Cubic(tf_keras.Sequential):
        def compute_loss(self, x, y, y_pred, sample_weight):
            return tf.reduce_mean(tf.abs(y - y_pred) ** 3)

    def build():
        model = Cubic([tf_keras.Input([4]), tf_keras.layers.Dense(1)])
        model.compile("adam")
        return model

    case = on_numbers(build)
    model = trainer.train(case.task(), case.data, tmp_path, SETTINGS).model
    assert_close(weights_of(model), weights_of(fitted_by_keras(case)), case.tolerance)
    loss = trainer.evaluate(case.task(), tmp_path, case.data)["loss"]
    assert loss == pytest.approx(np.mean(np.abs(PRICES - model(NUMBERS)) ** 3), rel=1e-5)


@pytest.mark.long
@pytest.mark.parametrize("make", [layer_with_a_metric, several_inputs_and_no_targets])
def test_a_layer_with_a_metric_trains_on_two_replicas(make, tmp_path):
    case, two = make(tf_keras, tmp_path), trainer.Hardware(cpu_replicas=2)
    model = trainer.train(case.task(), case.data, tmp_path, SETTINGS, hardware=two).model
    assert_close(weights_of(model), weights_of(fitted_by_keras(case)), case.tolerance)


@pytest.mark.long
def test_an_export_holds_the_weights_once(tmp_path):
    case = on_numbers(lambda: small(tf_keras))
    trainer.train(case.task(), case.data, tmp_path / "run", SETTINGS)
    trainer.export(case.task(), tmp_path / "run", tmp_path / "export")
    saved = tf.train.list_variables(str(tmp_path / "export/variables/variables"))
    assert [shape for _, shape in saved].count([4, 1]) == 1


def frozen_after_compile():
    model = small(tf_keras, middle=[tf_keras.layers.Dense(2)])
    model.get_layer("last").trainable = False
    return model


def with_a_used_optimizer():
    model = small(keras, "adam")
    model.optimizer.build(model.trainable_variables)
    model.optimizer.iterations.assign(1)
    return model


def with_an_optimizer_that_has_no_config():
    class Damped(keras.optimizers.SGD):
        def __init__(self, damping):
            super().__init__(momentum=1 - damping)

    return small(keras, Damped(0.1))


def with_a_variable_of_any_length():
    layer = tf_keras.layers.Dense(2)
    layer.seen = tf.Variable([0.0], trainable=False, shape=[None], name="seen")
    return small(tf_keras, middle=[layer])


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (frozen_after_compile, "`trainable` of last was changed after `compile`"),
        (with_a_used_optimizer, "Adam has state from earlier training"),
        (with_an_optimizer_that_has_no_config, "Damped cannot be made anew from its config"),
        (with_a_variable_of_any_length, "fixed shape, unlike seen"),
    ],
)
def test_what_cannot_be_as_under_fit_is_refused_before_training(build, cause, tmp_path):
    case = on_numbers(build)
    with pytest.raises(trainer.UserError, match=cause):
        trainer.train(case.task(), case.data, tmp_path, SETTINGS)
    assert not (tmp_path / "run.json").exists()
