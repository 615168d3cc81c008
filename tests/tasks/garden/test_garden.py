"""Model Garden's experiments train as under their own steps, and gain Lockstep's guarantees."""

import dataclasses
import json
import re
import shutil

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import trainer
from data_io.base.errors import UserError
from tasks.garden import Garden, experiment
from tests import gardens, samples
from trainer.cluster import strategy
from trainer.engine.input.feeding import on_one_host
from trainer.jobs.setup import sources
from trainer.jobs.setup.assembly import assemble

VIT, BERT, RETINANET = (
    "vit_imagenet_pretrain",
    "bert/sentence_prediction",
    "retinanet_resnetfpn_coco",
)
OPTIMIZER = "trainer.optimizer_config."
# Rates at which six steps move the weights far beyond the tolerance.
BRISK = {
    VIT: {
        OPTIMIZER + "warmup.linear.warmup_steps": 3,
        "task.model.kernel_initializer": "he_normal",
    },
    BERT: {
        OPTIMIZER + "learning_rate.polynomial.initial_learning_rate": 0.01,
        "task.model.encoder.bert.dropout_rate": 0.0,
        "task.model.encoder.bert.attention_dropout_rate": 0.0,
    },
    "resnet_imagenet": {
        OPTIMIZER + "ema": {"average_decay": 0.7, "start_step": 2, "trainable_weights_only": False}
    },
    RETINANET: {},
    "seg_deeplabv3_pascal": {},
}
RANDOM = {
    VIT: {
        "task.train_data.mixup_and_cutmix": {"mixup_alpha": 0.8},
        "task.losses": {"one_hot": False, "soft_labels": True},
        "task.model.backbone.vit.transformer.dropout_rate": 0.1,
    },
    BERT: {"task.model.encoder.bert.dropout_rate": 0.1},
    "resnet_imagenet": {
        "task.train_data.aug_type": {"type": "randaug"},
        "task.train_data.random_erasing": {"probability": 0.5},
        "task.model.backbone.resnet.stochastic_depth_drop_rate": 0.3,
    },
}


def own_optimizer(config, garden, model):
    optimizer = garden.create_optimizer(config.trainer.optimizer_config)
    if hasattr(optimizer, "shadow_copy"):
        optimizer.shadow_copy(model)
    return optimizer


@pytest.mark.parametrize("name", samples.only_quick(BRISK, BERT))
def test_six_steps_give_the_weights_of_its_own_step_and_optimizer(name, tmp_path, monkeypatch):
    from official.core import task_factory

    make = tf_keras.layers.Dropout.__init__  # No setting reaches that of BERT's head.
    monkeypatch.setattr(
        tf_keras.layers.Dropout, "__init__", lambda self, rate, **more: make(self, 0.0, **more)
    )
    overrides = gardens.small(name) | BRISK[name]
    task = Garden(name, overrides)
    settings = trainer.Settings(**task.settings())
    opened = sources.open_sources(task, gardens.write_data(name, tmp_path), None, settings)
    parts = assemble(task, opened, settings, strategy.single_replica())
    ours, batches = parts.state.network.model, list(on_one_host(task, parts.plan()).take(6))

    config = experiment.load(name, experiment.read_overrides(overrides))
    garden = task_factory.get_task(config.task)
    model, start = garden.build_model(), ours.get_weights()
    inputs = [(b.features["images"], b.targets) if name == RETINANET else b[:2] for b in batches]
    inputs = [pair[0] if name == BERT else tuple(pair) for pair in inputs]
    model(inputs[0] if name == BERT else inputs[0][0], training=name == RETINANET)
    model.set_weights(start)
    optimizer, metrics = own_optimizer(config, garden, model), garden.build_metrics()
    step = tf.function(lambda one: garden.train_step(one, model, optimizer, metrics))
    losses = [float(step(one)["loss"]) for one in inputs]

    assert parts.trainer().train(tf.constant(6))["loss"] == pytest.approx(np.mean(losses), rel=1e-4)
    assert max(np.abs(a - b).max() for a, b in zip(start, model.get_weights(), strict=True)) > 1e-3
    for found, expected in zip(ours.weights, model.weights, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5, err_msg=found.name)
    with parts.state.averaged():
        pairs = zip(ours.weights, model.weights, strict=True)
        for found, expected in pairs if hasattr(optimizer, "shadow_copy") else ():
            np.testing.assert_allclose(found, optimizer.get_slot(expected, "average"), atol=1e-5)


@pytest.mark.parametrize("name", BRISK)
@pytest.mark.long
def test_with_randomness_it_resumes_bit_for_bit_and_scores_every_example(name, tmp_path, lockstep):
    data, overrides = (
        gardens.write_data(name, tmp_path / "data"),
        gardens.small(name) | RANDOM.get(name, {}),
    )
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    said = lockstep("train", data=data, **gardens.flags(name, whole, overrides)).err
    shutil.copytree(whole, resumed)
    for path in resumed.glob("checkpoints/*6*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    again = lockstep("train", data=data, **gardens.flags(name, resumed, overrides)).err
    assert "Resuming after step 4" in again
    samples.assert_same_bits(whole, resumed)
    assert samples.logged(whole, "validation")[-1]["examples"] == 7
    assert "no checkpoint holds" not in said and "will not repeat" not in said


def own_paths(data):
    return {f"task.{x}_data.input_path": f"{data}/{x}*" for x in ("train", "validation")}


@pytest.mark.long
def test_its_own_paths_serve_and_padding_counts_for_nothing(tmp_path, lockstep):
    data, run = gardens.write_data(BERT, tmp_path / "data"), tmp_path / "run"
    overrides = (
        gardens.small(BERT, task__metric_type="matthews_corrcoef") | BRISK[BERT] | own_paths(data)
    )
    path = samples.write(tmp_path / "small.yaml", json.dumps(overrides).replace("0.01", "1e-2"))
    lockstep("train", cpu_replicas=2, **gardens.flags(BERT, run, str(path)))
    path.unlink()
    found = json.loads(lockstep("evaluate", model_dir=run, json=True).out)

    from official.core import task_factory

    config = experiment.load(BERT, experiment.read_overrides(overrides))
    garden, model = task_factory.get_task(config.task), trainer.load(Garden(BERT), run)
    (everything,), metrics = (
        garden.build_inputs(config.task.validation_data),
        garden.build_metrics(),
    )
    logs = garden.validation_step(everything, model, metrics)
    state = garden.aggregate_logs(None, tf.nest.map_structure(lambda x: (x,), logs))
    expected = {"loss": logs["loss"], "cls_accuracy": metrics[0].result()}
    for name, value in (expected | garden.reduce_aggregated_logs(state)).items():
        assert found[name] == pytest.approx(float(value), abs=1e-5)


@pytest.mark.long
def test_a_classifier_takes_folders_and_its_weights_go_to_model_garden_and_back(
    shapes, tmp_path, lockstep
):
    overrides = gardens.small(VIT, task__model__num_classes=4) | BRISK[VIT]
    run, answers = tmp_path / "run", tmp_path / "answers.jsonl"
    lockstep("train", data=shapes, **gardens.flags(VIT, run, overrides))
    lockstep("export", model_dir=run, output=tmp_path / "export")
    lockstep("predict", model=tmp_path / "export", input=shapes / "validation", output=answers)
    rows = map(json.loads, answers.read_text().splitlines())
    right = np.mean([f"/{row['label']}/" in row["id"] for row in rows])
    assert right == pytest.approx(samples.logged(run, "validation")[-1]["accuracy"])
    assert json.loads((run / "run.json").read_text())["fitted"]["classes"] == [
        "background",
        *samples.CLASSES,
    ]

    lockstep("export", model_dir=run, output=(weights := tmp_path / "weights"), format="checkpoint")
    trained = trainer.load(Garden(VIT), run).get_weights()
    task = Garden(VIT, overrides | {"task.init_checkpoint": str(weights)})
    settings = trainer.Settings(**task.settings())
    found = trainer.testing.step(task, shapes, settings).weights
    tf.nest.map_structure(np.testing.assert_array_equal, list(found.values()), trained)
    other = Garden(VIT, overrides | {"task.model.num_classes": 3})
    found = trainer.testing.step(
        other, shapes, dataclasses.replace(settings, init_from=str(weights))
    ).weights
    tf.nest.map_structure(np.testing.assert_array_equal, list(found.values())[:-2], trained[:-2])


@pytest.mark.long
def test_a_detector_takes_loose_boxes_and_its_export_finds_what_evaluation_did(
    voc, tmp_path, lockstep
):
    classes = samples.opened(voc)["train"].schema.classes
    overrides = gardens.small(RETINANET, task__model__num_classes=len(classes) + 1)
    overrides["task.model.detection_generator.pre_nms_score_threshold"] = 0.0
    lockstep("train", data=voc, **gardens.flags(RETINANET, run := tmp_path / "run", overrides))
    assert 0 <= samples.logged(run, "validation")[-1]["AP"] <= 1
    replayed = json.loads(lockstep("replay", model_dir=run, step=1, json=True).out)
    losses = [example["loss"] for example in replayed["examples"]]
    assert min(losses) > 0 and len(set(losses)) == len(losses)
    lockstep("export", model_dir=run, output=tmp_path / "export")
    lockstep("predict", model=tmp_path / "export", input=voc, output=tmp_path / "answers.jsonl")
    row = json.loads((tmp_path / "answers.jsonl").read_text().splitlines()[0])
    assert row["labels"] and set(row["labels"]) <= set(classes)
    assert (np.max(row["boxes"], axis=0)[2:] <= samples.Image.open(row["id"]).size).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"task.model.num_clases": 3}, "no task.model.num_clases. Did you mean 'num_classes'"),
        ({"task.model.backbone.resnet.model_id": 18}, "would be ignored.*Set that to resnet"),
        ({"trainer.optimizer_config.optimizer.type": "adamm"}, "Did you mean 'adam"),
        ({"runtime.num_cores_per_replica": 2}, "does not split a model.*Make it 1"),
        ({"task.differential_privacy_config.clipping_norm": 1.0}, "privacy_config is set.*null"),
        ({"trainer.loss_upper_bound": 9.0}, "stops only at a loss that is not finite"),
        (
            {"task.validation_data.tfds_name": "cifar10", "task.validation_data.input_path": ""},
            "validates on 'cifar10' from TFDS",
        ),
        ({"task.train_data.tfds_name": "cifar10"}, "'cifar10' from TFDS.*--data"),
        (
            {"task.train_data.input_path": "absent*"},
            "matches no file. It is task.train_data.input_path",
        ),
        ({"task.model.num_classes": 2}, "has the label 2, and the model's classes run from 0 to 1"),
        ({"task.init_checkpoint": "absent"}, "no checkpoint at absent"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(change, message, tmp_path):
    task = Garden(VIT, gardens.small(VIT) | own_paths(gardens.write_data(VIT, tmp_path)) | change)
    with pytest.raises(UserError, match=message):
        trainer.testing.step(task, None)


def test_a_key_that_a_yaml_file_repeats_is_refused(tmp_path):
    path = samples.write(tmp_path / "twice.yaml", "task: {name: a}\ntrainer: {}\ntask: {}\n")
    with pytest.raises(UserError, match="line 3 repeats the key 'task'"):
        Garden(VIT, str(path)).settings()


def test_every_setting_of_the_trainer_and_the_reader_has_a_place():
    from official.core import config_definitions

    from tasks.garden import settings

    places = (
        *settings._HONOURED,
        *settings._REPLACED.values(),
        *list(settings._REFUSED.values())[:-1],
    )
    keys = dict(experiment.flatten(config_definitions.ExperimentConfig().as_dict()))
    its_own = {"task.init_checkpoint", "task.model", "task.name"}
    assert {x for x in keys if not any(re.fullmatch(one, x) for one in places)} == its_own


def test_a_registered_task_with_a_dataset_of_its_own_trains_and_scores_each_example(
    tmp_path, lockstep
):
    from official.core import base_task, config_definitions, exp_factory, task_factory

    @dataclasses.dataclass
    class LineConfig(config_definitions.TaskConfig):
        slope: float = 2.0

    @task_factory.register_task_cls(LineConfig)
    class Line(base_task.Task):
        def build_model(self):
            return tf_keras.Sequential([tf_keras.layers.Dense(1)])

        def build_inputs(self, params, input_context=None):
            x = np.linspace(-1, 1, 10, dtype=np.float32)[:, None]
            pairs = tf.data.Dataset.from_tensor_slices((x, x * self.task_config.slope))
            return pairs.batch(params.global_batch_size)

        def build_losses(self, labels, model_outputs, aux_losses=None):
            return tf.reduce_mean((labels - model_outputs) ** 2)

    exp_factory.register_config_factory("line")(
        lambda: config_definitions.ExperimentConfig(task=LineConfig())
    )
    rule = (
        "optimizer.type=sgd",
        "learning_rate.type=constant",
        "learning_rate.constant.learning_rate=0.3",
    )
    overrides = [
        ",".join(OPTIMIZER + x for x in rule),
        {"trainer.validation_steps": 1, "task.slope": 3.0},
    ]
    flags = gardens.flags("line", tmp_path, overrides, TRAIN_STEPS=60, GLOBAL_BATCH_SIZE=4)
    assert "leaves the reading to it" in lockstep("train", **flags).err
    assert trainer.load(Garden("line", overrides), tmp_path).weights[0].numpy() == pytest.approx(
        3, abs=0.01
    )
    assert samples.logged(tmp_path, "validation")[-1]["examples"] == 10
