"""Model Garden's experiments made small, and generated records for each."""

import numpy as np
import tensorflow as tf
from PIL import Image

from tasks.garden import experiment
from tests import samples

CLASSES, LENGTH, WORDS = 3, 8, 30
SHORT = {
    "trainer.train_steps": 6,
    "trainer.steps_per_loop": 2,
    "trainer.checkpoint_interval": 2,
    "task.train_data.global_batch_size": 4,
    "task.init_checkpoint": None,
}
VIT = {
    "hidden_size": 8,
    "patch_size": 8,
    "representation_size": 8,
    "transformer": {"mlp_dim": 16, "num_heads": 2, "num_layers": 1},
}
BERT = {
    "vocab_size": WORDS,
    "hidden_size": 8,
    "num_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
    "max_position_embeddings": LENGTH,
}
# For each key that an experiment has.
SMALLER = {
    "task.model.num_classes": CLASSES,
    "task.model.backbone.resnet.model_id": 10,
    "task.model.backbone.dilated_resnet.model_id": 50,
    "task.model.backbone.revnet.model_id": 38,
    "task.model.decoder.fpn.num_filters": 8,
    "task.model.decoder.aspp.num_filters": 8,
    "task.model.roi_sampler.num_sampled_rois": 8,
    "task.model.mask_sampler.num_sampled_masks": 4,
    **{f"task.model.{x}head.num_filters": 8 for x in ("", "rpn_", "detection_", "mask_")},
    "task.model.decoder.aspp.pool_kernel_size": [],
    "task.model.head.num_convs": 1,
    "task.model.detection_head.fc_dims": 8,
    "task.model.backbone.vit.model_name": "smallest",
    **{
        f"task.model.{part}encoder.bert.{key}": value
        for part in ("", "generator_", "discriminator_")
        for key, value in BERT.items()
    },
    **{
        f"task.{data}_data.{key}": value
        for data in ("train", "validation")
        for key, value in {
            "seq_length": LENGTH,
            "max_predictions_per_seq": 2,
            "output_size": [32, 32],
            "groundtruth_padded_size": [48, 48],
            "feature_shape": [4, 32, 32, 3],
            "min_image_size": 32,
            "num_test_clips": 1,
            "num_test_crops": 1,
            "num_classes": CLASSES,
            "tfds_name": "",
        }.items()
    },
    "task.model.sequence_length": LENGTH,
    "task.model.num_masked_tokens": 2,
    "task.class_names": ["O", "B-A", "I-A"],
    "trainer.optimizer_config.learning_rate.polynomial.decay_steps": 20,
    "trainer.optimizer_config.warmup.polynomial.warmup_steps": 2,
}


def small(name, **more):
    """Overrides. In `more`, two underscores stand for a dot."""
    from official.core import exp_factory

    experiment.load("bert/squad" if "/" in name else "resnet_imagenet", [])  # Registers the rest.
    own = dict(experiment.flatten(exp_factory.get_exp_config(name).as_dict()))
    if "task.model.backbone.vit.model_name" in own:  # Its sizes come only by name.
        from official.vision.modeling.backbones import vit

        vit.VIT_SPECS = {**vit.VIT_SPECS, "smallest": VIT}
    found = SHORT | {key: value for key, value in SMALLER.items() if key in own}
    if "task.model.input_size" in own:
        side = 128 if "task.model.anchor.num_scales" in own else 32
        found["task.model.input_size"] = [side, side, 3]
    found |= {key: [32, 32] for key in own if key.endswith("data.crop_size") and own[key]}
    return found | {key.replace("__", "."): value for key, value in more.items()}


def _image_row(nth):
    label = nth % CLASSES
    mask = np.zeros((40, 48), np.uint8)
    mask[8:30, 10 + nth % 8 : 40] = 1 + nth % 2
    mask = samples.encode(Image.fromarray(mask), "PNG")
    edges = {"xmin": 0.1 + 0.02 * (nth % 8), "ymin": 0.2, "xmax": 0.8, "ymax": 0.9}
    return {
        "image/encoded": [samples.encode(samples.picture(nth, (48, 40), label))],
        "image/class/label": [label],
        "image/class/text": [samples.CLASSES[label].encode()],
        "image/height": [40],
        "image/width": [48],
        "image/source_id": [str(nth + 1).encode()],
        "image/segmentation/class/encoded": [mask],
        **{f"image/object/bbox/{name}": [edge] for name, edge in edges.items()},
        "image/object/class/label": [1 + nth % 2],
        "image/object/mask": [mask],
    }


def _text_row(nth, by_word):
    words = np.random.default_rng(nth).integers(5, WORDS, LENGTH).tolist()
    return {
        "input_ids": words,
        "input_mask": [1] * LENGTH,
        "segment_ids": [0] * LENGTH,
        "label_ids": [x % CLASSES for x in words] if by_word else [nth % CLASSES],
        "masked_lm_positions": [1, 2],
        "masked_lm_ids": words[1:3],
        "masked_lm_weights": [1.0, float(nth % 2)],
        "next_sentence_labels": [nth % 2],
        "start_positions": [1],
        "end_positions": [2],
        "sentence_id": [nth],
        "sub_sentence_id": [0],
        "text": [b"red green" if nth % 2 else b"blue"],
        "label": [nth % 2],
    }


def _clip(nth):
    clip = tf.train.SequenceExample()
    clip.context.feature["clip/label/index"].int64_list.value.append(nth % CLASSES)
    for frame in range(8):
        frames = clip.feature_lists.feature_list["image/encoded"].feature
        frames.add().bytes_list.value.append(samples.encode(samples.picture(nth + frame, (48, 40))))
    return clip.SerializeToString()


def write_data(name, folder):
    """24 records to train on, and 7 to validate on."""
    for split, numbers in {"train": range(24), "validation": range(24, 31)}.items():
        path = folder / f"{split}.tfrecord"
        if name.startswith("video"):
            folder.mkdir(exist_ok=True)
            with tf.io.TFRecordWriter(str(path)) as writer:
                for nth in numbers:
                    writer.write(_clip(nth))
        elif "/" in name:
            samples.write_records(path, [_text_row(nth, "tagging" in name) for nth in numbers])
        else:
            samples.write_records(path, map(_image_row, numbers))
    return folder


def flags(name, model_dir, overrides, **bindings):
    chosen = {"EXPERIMENT": name, "OVERRIDES": overrides, **bindings}
    return {"gin_file": "garden.gin", "model_dir": model_dir, "bindings": chosen}
