"""Each kind of vision and language experiment that Model Garden registers, on generated data."""

import numpy as np
import pytest

from tasks import internals
from tasks.garden import experiment
from tests import gardens, samples

# One of each kind of task is evaluated too.
SCORED = [
    "mobilenet_imagenet",
    "maskrcnn_resnetfpn_coco",
    "seg_resnetfpn_pascal",
    "video_classification_kinetics400",
    "bert/sentence_prediction_text",
    "bert/tagging",
    "bert/pretraining",
    "electra/pretraining",
]
TRAINED = [
    "revnet_imagenet",
    "deit_imagenet_pretrain",
    "cascadercnn_spinenet_coco",
    "bert/text_wiki_pretraining",
]
# tests/tasks/garden compares these with their own steps.
COMPARED = [
    "resnet_imagenet",
    "vit_imagenet_pretrain",
    "retinanet_resnetfpn_coco",
    "seg_deeplabv3_pascal",
    "bert/sentence_prediction",
]
# These are not run. Each has the task of one above, with another backbone, head or data set.
VARIANTS = [
    "resnet_rs_imagenet",
    "vit_imagenet_finetune",
    "retinanet_spinenet_coco",
    "retinanet_mobile_coco",
    "fasterrcnn_resnetfpn_coco",
    "maskrcnn_spinenet_coco",
    "maskrcnn_mobilenet_coco",
    "seg_deeplabv3plus_pascal",
    "mnv2_deeplabv3_pascal",
    "seg_deeplabv3plus_cityscapes",
    "mnv2_deeplabv3_cityscapes",
    "mnv2_deeplabv3plus_cityscapes",
    "video_classification_ucf101",
    "video_classification_kinetics600",
    "video_classification_kinetics700",
    "video_classification_kinetics700_2020",
]
REFUSED = {
    **dict.fromkeys(
        ("image_classification", "retinanet", "semantic_segmentation", "video_classification"),
        "Optimizer type must be specified",
    ),
    "wmt_transformer/large": "sentencepiece_model_path",
    "bert/squad": "The input of task.validation_data cannot be built",
    "bert/pretraining_dynamic": "batches vary in length",
}


def flags(name, folder):
    data = gardens.write_data(name, folder / "data")
    overrides = gardens.small(name, trainer__train_steps=2, task__train_data__global_batch_size=2)
    overrides["task.train_data.input_path"] = f"{data}/train*"
    overrides["task.validation_data.input_path"] = f"{data}/validation*" * (name in SCORED)
    if "video" in name and name not in REFUSED:  # Its rate is meant for a batch of 1,024.
        overrides["trainer.optimizer_config.learning_rate.cosine.initial_learning_rate"] = 1e-6
    if "text" in name:
        words = "[PAD] [UNK] [CLS] [SEP] [MASK] red green blue".replace(" ", "\n")
        vocabulary = str(samples.write(folder / "words.txt", words))
        own = {"vocab_file": vocabulary, "text_fields": ["text"]}
        if "wiki" in name:
            own = {"vocab_file_path": vocabulary, "text_field_names": ["text"]}
        overrides |= {f"task.{x}_data": own for x in ("train", "validation")}
    return {"holdout": 0, **gardens.flags(name, folder / "run", overrides)}


@pytest.mark.long
@pytest.mark.parametrize("name", [*SCORED, *TRAINED])
def test_it_trains_two_steps(name, tmp_path, lockstep):
    lockstep("train", **flags(name, tmp_path))
    assert np.isfinite(samples.losses(tmp_path / "run")[2])
    assert [x["examples"] for x in samples.logged(tmp_path / "run", "validation")] == [7] * (
        name in SCORED
    )


@pytest.mark.long
@pytest.mark.parametrize("name", REFUSED)
def test_it_is_refused_with_the_cause(name, tmp_path, lockstep):
    assert REFUSED[name] in lockstep("train", status=2, **flags(name, tmp_path)).err


@pytest.mark.long
def test_these_are_all_that_there_are():
    experiment.load("bert/squad", [])
    listed = {*SCORED, *TRAINED, *COMPARED, *VARIANTS, *REFUSED}
    assert set(internals.experiment_names()) - {"mock"} == listed


@pytest.mark.long
def test_a_checkpoint_in_a_bucket_that_cannot_be_reached_is_named_with_the_fix(
    tmp_path, lockstep, bucket
):
    name = "vit_imagenet_pretrain"
    overrides = gardens.small(name, task__init_checkpoint=f"{bucket.url}/ckpt-1")
    data = gardens.write_data(name, tmp_path / "data")
    said = lockstep(
        "train", status=2, data=data, **gardens.flags(name, tmp_path / "run", overrides)
    )
    assert "set task.init_checkpoint" in said.err
