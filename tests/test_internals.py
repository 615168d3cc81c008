"""What Lockstep relies on in other libraries' private names. An upgrade may break any of these."""

import contextlib
import io
import subprocess
import sys

import gin
import keras
import numpy as np
import orbit
import pytest
import tensorflow as tf
import tf_keras

import data_io.base.internals
import data_io.order
import tasks.internals
from trainer.cluster import replicas, strategy
from trainer.cluster.strategy import Hardware, connect
from trainer.engine.optim import optimizers
from trainer.internals import gin_registry, keras_layers, keras_optimizers, tf_runtime, tf_tracing
from trainer.model import graphs, variables


def test_a_skipped_package_is_not_rewritten_but_the_users_function_within_it_is():
    def branching(value):
        return value if value > 0 else -value

    def unconverted(function):
        return tf.function(lambda x: function(x), autograph=False)(tf.constant(-2))

    with pytest.raises(TypeError, match="as a Python `bool`"):
        unconverted(branching)
    assert (
        tf.function(lambda x: data_io.base.internals.with_autograph(branching)(x))(tf.constant(-2))
        == 2
    )
    rules = data_io.base.internals.autograph_config.CONVERSION_RULES
    assert [rule.get_action(data_io.order).name for rule in rules].count("DO_NOT_CONVERT") == 1


def test_a_stream_seeks_and_a_listing_tells_absence(tmp_path):
    (tmp_path / "file").write_bytes(b"abcdef")
    stream = data_io.base.internals.open_stream(str(tmp_path / "file"), 2)
    stream.seek(3)
    assert (stream.read(9), stream.tell()) == (b"def", 6)
    assert data_io.base.internals.list_children(str(tmp_path)) == ["file"]
    with pytest.raises(tf.errors.NotFoundError):
        data_io.base.internals.list_children(str(tmp_path / "absent"))


@pytest.mark.parametrize("library", [tf_keras, keras])
def test_layers_are_listed_depth_first_from_the_model_itself(library):
    a, b, c = (library.layers.Dense(1, name=name) for name in "abc")
    model = library.Sequential([a, library.Sequential([b], name="inner"), c], name="model")
    order = [layer.name for layer in keras_layers.layers_within(model)]
    direct = {layer.name for layer in keras_layers.layers_directly_within(model)}
    assert order == ["model", "a", "inner", "b", "c"]
    assert direct == {"a", "inner", "c"}


def test_a_fused_batch_norm_can_keep_the_plain_variance():
    norm, pixels = tf_keras.layers.BatchNormalization(momentum=0.0), np.float32([0, 2])
    keras_layers.drop_bessels_correction(norm)
    norm(pixels.reshape(2, 1, 1, 1), training=True)
    assert norm.fused
    assert norm.moving_variance.numpy() == pytest.approx([1.0])


@pytest.mark.parametrize(
    "kind", [keras.optimizers.SGD, tf_keras.optimizers.SGD, tf_keras.optimizers.legacy.SGD]
)
def test_an_optimizer_gives_up_its_rate_its_settings_and_its_state(kind):
    pattern, weight = kind(0.25, momentum=0.5), tf.Variable([5.0], name="weight")
    assert (float(keras_optimizers.rate_of(pattern)), keras_optimizers.has_been_built(pattern)) == (
        0.25,
        False,
    )
    with variables.recording_creations() as made:
        optimizer = keras_optimizers.optimizer_like(
            pattern, optimizers.RunSchedule(lambda: tf.constant(2.0))
        )
        keras_optimizers.build_optimizer(optimizer, [weight])
    for _ in range(2):
        optimizer.apply_gradients([(tf.ones([1]), weight)])
    assert (weight.numpy(), keras_optimizers.has_been_built(optimizer)) == ([0.0], True)
    assert [x.numpy().sum() for x in keras_optimizers.state_variables(optimizer, made)] in (
        [2, -3],
        [-3, 2],
    )


def test_a_trace_knows_that_xla_will_compile_it():
    ask = lambda: tf.constant(tf_tracing.is_being_compiled())  # noqa: E731
    assert [bool(tf.function(ask, jit_compile=xla)()) for xla in (False, True)] == [False, True]


def test_orbit_starts_again_once_its_iterator_is_dropped():
    seen = []

    class Reading(orbit.StandardTrainer):
        def train_step(self, iterator):
            seen.append(int(next(iterator)))

    eager = orbit.StandardTrainerOptions(use_tf_function=False, use_tf_while_loop=False)
    trainer = Reading(tf.data.Dataset.range(9), eager)
    trainer.train(tf.constant(2))
    tf_runtime.drop_iterator(trainer)
    trainer.train(tf.constant(1))
    assert seen == [0, 1, 0]


def test_a_lookup_table_is_trackable_and_a_number_is_not():
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([1], [2]), 0)
    assert (tf_tracing.is_trackable(table), tf_tracing.is_trackable(1)) == (True, False)


def test_a_dataset_tells_its_steps_and_its_iterator_can_be_saved():
    own = data_io.base.internals
    dataset = tf.data.Dataset.range(5).map(lambda n: 2 * n, 2)
    assert [own.transformation_of(x) for x in (dataset, *own.inputs_of(dataset))] == [
        "ParallelMap",
        "Range",
    ]
    assert "Mul" in graphs.op_types(own.functions_of(dataset)[0])
    first, second = iter(dataset), iter(dataset)
    next(first)
    own.restore_iterator(second, own.serialize_iterator(first))
    assert list(map(int, second)) == [2, 4, 6, 8]
    assert list(map(int, own.dataset_from_graph(own.graph_of(dataset), dataset))) == [0, 2, 4, 6, 8]


def test_the_cpu_can_be_split_after_tensorflow_has_started():
    program = """if True:
        import trainer, tensorflow as tf
        early = tf.Variable(3)
        assert trainer.connect(trainer.Hardware(cpu_replicas=2)).replicas == 2
        with tf.device("CPU:1"):
            print((early + 1).device, int(early + 1))
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.endswith("CPU:1 4\n"), done.stderr


def test_gin_tells_its_names_what_it_has_passed_and_asks_our_reader_first():
    gin.clear_config()
    probe = gin.configurable("probe", module="tests.internals")(lambda size=1: size)
    assert list(gin_registry.configurables("probe")) == ["tests.internals.probe"]
    assert (gin_registry.is_constant("gin.REQUIRED"), gin_registry.is_constant("x")) == (
        True,
        False,
    )
    text = contextlib.closing(io.StringIO("probe.size = 3"))
    with gin_registry.reading_first(lambda _: text, lambda name: name == __file__):
        gin.parse_config_file(__file__)
    with gin.config_scope("inner"):
        assert probe() == 3
    assert gin_registry.arguments_read() == {("inner", "tests.internals.probe", "size"): 3}


@pytest.mark.parametrize("library", [tf_keras, keras])
def test_a_layer_can_be_asked_and_told_whether_it_is_training(library):
    class Asking(library.layers.Layer):
        def call(self, x, training=True):
            told.append((training, keras_layers.is_training(self)))
            return x

    told, layer = [], Asking()
    layer(tf.ones(1), training=True)
    with keras_layers.in_inference():
        layer(tf.ones(1))
    assert (told[0], told[-1]) == ((True, True), (False, False))


def test_a_mask_is_copied_to_where_each_keras_looks_for_it():
    for library in (tf_keras, keras):
        masked = library.layers.Masking()(tf.constant([[[2.0], [0.0]]]))
        keras_layers.set_mask(copy := masked + 0, keras_layers.mask_of(masked))
        assert library.layers.GlobalAveragePooling1D()(copy).numpy() == [[2.0]]


def test_a_graph_reads_a_variable_by_one_of_its_handles():
    layer = tf_keras.layers.Dense(1, dtype="mixed_bfloat16")
    layer.build([None, 1])
    (read,) = tf.function(lambda: layer.kernel + 0).get_concrete_function().captured_inputs
    assert [handle is read for handle in tf_tracing.handles(layer.kernel)] == [True]


def test_a_traced_op_can_be_swapped_and_a_functions_call_redirected():
    inner = tf.function(lambda: 5.0)

    def traced():
        with (
            tf_tracing.watching_ops(lambda op: [op.inputs[0]] if op.type == "Neg" else None),
            tf_tracing.calling_functions_through(lambda call, function: 7.0),
        ):
            return tf.negative(tf.constant(2.0)), inner()

    assert [float(x) for x in tf.function(traced, autograph=False)()] == [2, 7]
    assert inner() == 5


def test_every_generator_asks_for_its_seed_and_keeps_its_state():
    ours, theirs = keras.random.SeedGenerator(1), tf.random.Generator.from_seed(1)

    def draws():
        made = keras.random.normal([], seed=ours), keras.random.normal([]), theirs.normal([])
        return [float(x) for x in made]

    with tf_tracing.seeds_from(lambda generator, first: (first(), tf.constant([3, 4]))[1]):
        assert draws() == draws()
    assert all(a != b for a, b in zip(draws(), draws(), strict=True))


def test_global_seeds_come_back():
    def draws(disturb):
        tf_keras.utils.set_random_seed(3)
        with keras_layers.keeping_global_state():
            disturb()
        return float(tf.random.normal([])), float(tf_keras.initializers.RandomNormal()([]))

    assert draws(lambda: None) == draws(lambda: tf_keras.utils.set_random_seed(4))


def test_a_branch_tells_which_variables_it_only_reads():
    read, written = tf.Variable(1.0), tf.Variable(2.0)

    def step(flag):
        tf.cond(flag, lambda: written.assign(read).read_value(), lambda: 0.0)

    traced = tf.function(step).get_concrete_function(tf.TensorSpec([], tf.bool))
    ((_, handle),) = graphs.writes(traced.graph.get_operations())
    assert handle is written.handle


def test_a_concrete_function_reads_stand_ins_and_leaves_the_variable_alone():
    variable = tf.Variable(2.0)
    traced = tf.function(lambda: variable * 3).get_concrete_function()
    (stand_in,) = tf_tracing.rebind_to_new_variables(traced, [variable])
    stand_in.assign(5.0)
    assert (traced().numpy(), variable.numpy()) == (15, 2)


def test_a_step_that_is_alone_counts_one_replica_and_only_while_it_is():
    two = strategy.connect(strategy.Hardware(cpu_replicas=2)).strategy
    with tf_tracing.as_the_only_replica():
        assert two.num_replicas_in_sync == 1
    assert two.num_replicas_in_sync == 2


@pytest.mark.parametrize("library", [tf_keras, keras])
def test_compiled_metrics_are_built_unfed_and_give_their_values(library):
    model = library.Sequential([library.Input([1]), library.layers.Dense(1)])
    model.compile("sgd", "mse", metrics=["mae"], weighted_metrics=["mae"])
    true, predicted = tf.constant([[1.0], [4.0]]), tf.zeros([2, 1])
    tasks.internals.build_compiled_parts(model, true, predicted)
    named = {metric.name: metric for metric in model.metrics}
    if library is keras:
        named = tasks.internals.compiled_metrics_by_name(named["compile_metrics"])
    assert named.keys() >= {"mae", "weighted_mae"}
    assert tasks.internals.wrapped_metric_values(
        named["mae"], true, predicted
    ).numpy().tolist() == [1, 4]


@pytest.mark.parametrize("library", [tf_keras, keras])
def test_a_mask_travels_on_its_tensor(library):
    mask = tasks.internals.keras_mask(
        library.layers.Embedding(3, 1, mask_zero=True)(tf.constant([[2, 0]]))
    )
    masked = tasks.internals.with_mask(tf.constant([[[1.0], [9.0]]]), mask)
    assert library.layers.GlobalAveragePooling1D()(masked).numpy() == 1


@pytest.mark.parametrize("library", [tf_keras, keras])
def test_a_numbering_counts_unnamed_layers_apart_from_all_others(library):
    own, outer = tasks.internals.SeparateNumbering(), library.layers.Dense(1).name
    for expected in ("dense", "dense_1"):
        with own:
            assert library.layers.Dense(1).name == expected
        assert library.layers.Dense(1).name != outer


def test_registered_experiments_are_listed_by_their_whole_names():
    from official.core import exp_factory

    exp_factory.register_config_factory("listed/below")(lambda: None)
    assert "listed/below" in tasks.internals.experiment_names()


@pytest.mark.parametrize(
    "gradient",
    [
        lambda tape, loss, weight: tape.gradient(loss, weight),
        lambda tape, loss, weight: tape.gradient(loss, weight, None),
        lambda tape, loss, weight: tape.gradient(target=loss, sources=weight),
    ],
)
def test_another_librarys_gradient_is_scaled_however_it_is_asked_for(gradient):
    weight = tf.Variable(1.0)
    with tf_tracing.as_the_only_replica(tf.constant(2.0**15)):
        with tf.GradientTape() as tape:
            loss = tf.cast(tf.cast(weight, tf.float16), tf.float32) * 2.0**-30
        assert gradient(tape, loss, weight) == 2.0**-30  # Unscaled, float16 rounds it to 0.


def test_a_conditional_and_a_loop_show_their_graphs():
    @tf.function(autograph=False)
    def function(x):
        x = tf.cond(x > 0, lambda: tf.sin(x), lambda: tf.cos(x))
        return tf.while_loop(lambda x: x < 9, lambda x: [tf.exp(x)], [x])

    ops = function.get_concrete_function(tf.TensorSpec([])).graph.get_operations()
    called = [graph for op in ops for graph in tf_tracing.called_graphs(op)]
    marks = {"Sin", "Cos", "Exp", "Less"}
    found = [marks & {op.type for op in graph.get_operations()} for graph in called]
    assert found == [{"Sin"}, {"Cos"}, {"Exp"}, {"Less"}]


def test_a_tape_can_be_made_to_sum_gradients_without_add_n():
    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.sin(x) + tf.cos(x) + tf.exp(x)
        return tape.gradient(y, x)

    def op_types():
        return graphs.op_types(tf.function(gradient).get_concrete_function(tf.TensorSpec([])))

    with tf_tracing.adding_in_order():
        assert "AddN" not in op_types()
    assert "AddN" in op_types()


def test_grapplers_options_and_op_determinism_are_restored():
    before = tf.config.optimizer.get_experimental_options()
    with tf_runtime.graph_optimizer_options(arithmetic_optimization=False):
        assert tf.config.optimizer.get_experimental_options()["arithmetic_optimization"] is False
        with tf_runtime.op_determinism():
            assert tf_runtime.config.is_op_determinism_enabled()
    assert tf.config.optimizer.get_experimental_options() == before
    assert not tf_runtime.config.is_op_determinism_enabled() and tf_runtime.has_started()


def test_a_keras_embedding_gathers_from_its_variable_without_reading_it_whole():
    embedding = keras.layers.Embedding(5, 2)
    expected = embedding(ids := tf.constant([[0, -1, 3]]))
    with keras_layers.gathering_from_variables():
        traced = tf.function(embedding.call).get_concrete_function(ids)
    assert "ReadVariableOp" not in graphs.op_types(traced)
    np.testing.assert_array_equal(traced(ids), expected)


@pytest.mark.parametrize("kind", [keras.optimizers.Adam, keras.optimizers.AdamW])
def test_the_fused_kernel_gives_the_weights_and_the_state_of_keras(kind):
    def after_three_steps(is_fused):
        weight, optimizer = keras.Variable([1.0, -2.0, 0.0]), kind(0.1, beta_1=0.8, epsilon=0.01)
        optimizer.build([weight])
        if is_fused:
            keras_optimizers.use_fused_kernel(optimizer)
        step = tf.function(lambda: optimizer.apply([weight**2 - 1], [weight]))
        assert ("ResourceApplyAdam" in graphs.op_types(step.get_concrete_function())) == is_fused
        for _ in range(3):
            step()
        return np.hstack([each.numpy() for each in (weight, *optimizer.variables)])

    # The kernel takes 1 - beta_2 in float32, which is off by 1.3e-5 of itself.
    np.testing.assert_allclose(after_three_steps(True), after_three_steps(False), rtol=3e-5)


def test_the_mlir_graph_optimizer_is_off_only_within_the_block():
    def is_off():
        traced = tf.function(lambda: tf.function(lambda: tf.ones(1))()).get_concrete_function()
        (call,) = (op for op in traced.graph.get_operations() if op.type == "PartitionedCall")
        config = tf.compat.v1.ConfigProto.FromString(call.get_attr("config_proto"))
        return config.graph_options.rewrite_options.disable_tfg_optimizer

    with tf_runtime.without_mlir_graph_optimizer():
        assert is_off()
    assert not is_off()


def test_within_an_update_the_replicas_can_all_reduce():
    strategy = connect(Hardware(cpu_replicas=2)).strategy
    with strategy.scope():
        variable = tf.Variable(0.0)

    def all_reduce(op):
        return [replicas.all_reduce_sum(op.outputs[0])] if op.type == "Sum" else None

    def update():
        with tf_tracing.updating_within_replicas(strategy, all_reduce):
            strategy.extended.update(variable, lambda v: v.assign(tf.reduce_sum([v + 1, 2.0])))

    tf.function(lambda: strategy.run(update))()
    assert [float(each) for each in variable.values] == [6, 6]


def test_a_keras_variable_like_another_has_its_path_and_takes_over_its_exclusion_from_decay():
    layer = keras.layers.Dense(2, name="layer")
    layer.build([None, 2])
    slices = [keras_optimizers.keras_variable_like(each, tf.ones(1)) for each in layer.weights]
    assert [each.path for each in slices] == ["layer/kernel", "layer/bias"]
    optimizer = keras.optimizers.SGD(1.0, weight_decay=0.5)
    optimizer.exclude_from_weight_decay([layer.bias])
    keras_optimizers.move_decay_exclusions(optimizer, [(layer.bias, slices[1])])
    optimizer.apply([tf.zeros(1)] * 2, slices)
    assert [float(each[0]) for each in slices] == [0.5, 1]
