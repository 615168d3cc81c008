"""COCO average precision, by pycocotools, against every box of the ground truth.

Scaling an axis does not change how boxes overlap, so boxes stay as fractions of their image.
"""

import contextlib
import io
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from data_io.base.errors import UserError
from data_io.schema import BOX_EDGES, BOX_FLAGS, BOX_LABEL, Example
from data_io.sources.source import Source
from tasks.protocols import Observed, Resummarize

BOX_FIELDS = (*BOX_EDGES, BOX_LABEL, *BOX_FLAGS)
# COCO scores at ten IoU thresholds, from 0.5 to 0.95, and at 101 recalls.
_THRESHOLD_COUNT = 10
_AT_IOU_50 = 0
_AT_IOU_75 = 5
_RECALLS = np.linspace(0, 1, 101)
_DETECTION_NAMES = ("boxes", "scores", "classes", "count")
_MOST_AS_A_FRACTION = 2

_Annotation = dict[str, Any]  # One box, in COCO's format.
_Matches = dict[str, Any]  # What pycocotools matched, for one class in one image.


def true_boxes(example: Example) -> np.ndarray:
    """Returns an example's [boxes, (xmin, ymin, xmax, ymax)], as fractions of its image."""
    return np.clip(np.stack([example[edge] for edge in BOX_EDGES], axis=1).astype(float), 0, 1)


def average_precision(observed: Observed, source: Source, classes: Sequence[str]) -> dict[str, Any]:
    """Computes COCO's average precision against the data's own boxes. Call it in `summarize`.

    Crowd regions and difficult objects count as they do in COCO and in Pascal VOC.

    Args:
        observed: Each image's detections, after non-maximum suppression. `boxes` is [images,
            detections, (xmin, ymin, xmax, ymax)], as fractions of the image. `scores` and `classes`
            are [images, detections]. `count` says how many of each image's are not padding.
        source: The examples, as `summarize` gets them.
        classes: The names of the classes.

    Returns:
        `ap`, `ap50` and `ap75`, over all classes and under `per_class` for each.

    Raises:
        UserError: If the detections are not in that form.
    """
    _require_detections(observed)
    # [IoU threshold, recall, class], with -1 for a class that has no true box.
    precision = _evaluate(observed, source, classes).eval["precision"][..., 0, 0]
    per_class = {name: _ap_metrics(precision[..., index]) for index, name in enumerate(classes)}
    return {**_ap_metrics(precision), "per_class": per_class}


def _require_detections(observed: Observed) -> None:
    if missing := [name for name in _DETECTION_NAMES if name not in observed]:
        raise UserError(f"Average precision needs '{missing[0]}'. Return it from `observe`.")
    is_real = np.arange(observed["scores"].shape[1]) < observed["count"][:, None]
    # A model that has learnt little may reach beyond the image, but not with most of its boxes.
    if is_real.any() and np.median(observed["boxes"][is_real]) > _MOST_AS_A_FRACTION:
        raise UserError(
            "Average precision takes boxes as fractions of their image, and these seem to be in "
            "pixels. Divide them by the image's width and height in `observe`."
        )


def _ap_metrics(precision: np.ndarray) -> dict[str, float | None]:
    return {
        "ap": _mean_of_known(precision),
        "ap50": _mean_of_known(precision[_AT_IOU_50]),
        "ap75": _mean_of_known(precision[_AT_IOU_75]),
    }


def _mean_of_known(precision: np.ndarray) -> float | None:
    known = precision[precision >= 0]
    return float(known.mean()) if known.size else None


def resummarizer(observed: Observed, source: Source, classes: Sequence[str]) -> Resummarize:
    """Returns a function that computes COCO's metrics with each image repeated so many times."""
    all_matches = _match(observed, source, classes)
    curves = [
        _PrecisionCurve([matches for matches in all_matches if matches["category_id"] == label])
        for label in range(len(classes))
    ]

    def resummarize(repeats: np.ndarray) -> dict[str, float | None]:
        by_class = [curve.average_precision(repeats) for curve in curves]
        present = [values for values in by_class if values is not None]
        means = np.mean(present, axis=0) if present else np.full(_THRESHOLD_COUNT, np.nan)
        return {"ap": means.mean(), "ap50": means[_AT_IOU_50], "ap75": means[_AT_IOU_75]}

    return resummarize


class _PrecisionCurve:
    """One class's detections from the best down, and which are correct at each IoU threshold."""

    def __init__(self, images: Sequence[_Matches]) -> None:
        self._image_ids = np.array([image["image_id"] for image in images], int)
        self._true_counts = np.array([(np.array(image["gtIgnore"]) == 0).sum() for image in images])
        scores = np.array([score for image in images for score in image["dtScores"]])
        best_first = np.argsort(-scores, kind="stable")
        detection_counts = [len(image["dtScores"]) for image in images]
        self._image_of_detection = np.repeat(self._image_ids, detection_counts)[best_first]

        def flags(key: str) -> np.ndarray:
            """Returns [thresholds, detections] booleans."""
            columns = [np.zeros((_THRESHOLD_COUNT, 0)), *(image[key] for image in images)]
            return np.hstack(columns)[:, best_first] > 0

        self._is_counted = ~flags("dtIgnore")
        self._is_correct = flags("dtMatches") & self._is_counted

    def average_precision(self, repeats: np.ndarray) -> np.ndarray | None:
        """Returns a value for each IoU threshold, or None if the images have no true box."""
        true_count = self._true_counts @ repeats[self._image_ids]
        if not true_count:
            return None
        weights = repeats[self._image_of_detection]
        correct = np.cumsum(np.where(self._is_correct, weights, 0), 1)
        predicted = np.cumsum(np.where(self._is_counted, weights, 0), 1)
        # The padding is the precision of 0 at recalls that are never reached.
        precision = np.pad(correct / np.maximum(predicted, 1e-9), [(0, 0), (0, 1)])
        envelopes = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
        return np.array(
            [
                envelope[np.searchsorted(recall, _RECALLS)].mean()
                for envelope, recall in zip(envelopes, correct / true_count, strict=True)
            ]
        )


class Disagreements(NamedTuple):
    """How each image's detections differ from its labels, at an IoU of 0.5."""

    unlabelled_scores: np.ndarray  # The best score of a detection that matches no label.
    missed_counts: np.ndarray  # The number of labels that no detection matches.


def disagreements(observed: Observed, source: Source, classes: Sequence[str]) -> Disagreements:
    """Compares each image's detections with its labels."""
    best_scores = np.zeros(len(source))
    missed_counts = np.zeros(len(source))
    for matches in _match(observed, source, classes):
        image = matches["image_id"]
        is_ignored = matches["dtIgnore"][_AT_IOU_50].astype(bool)
        is_unlabelled = (matches["dtMatches"][_AT_IOU_50] == 0) & ~is_ignored
        scores = np.array(matches["dtScores"])[is_unlabelled]
        best_scores[image] = scores.max(initial=best_scores[image])
        is_missed = (matches["gtMatches"][_AT_IOU_50] == 0) & (np.array(matches["gtIgnore"]) == 0)
        missed_counts[image] += is_missed.sum()
    return Disagreements(best_scores, missed_counts)


def _match(observed: Observed, source: Source, classes: Sequence[str]) -> list[_Matches]:
    """Returns the matches of each pair of an image and a class that has any box."""
    return [matches for matches in _evaluate(observed, source, classes).evalImgs if matches]


def _evaluate(observed: Observed, source: Source, classes: Sequence[str]) -> COCOeval:
    with contextlib.redirect_stdout(io.StringIO()):  # pycocotools prints its progress.
        truth = _as_coco(list(_true_annotations(source)), len(source), len(classes))
        detections = _as_coco(list(_detected_annotations(observed)), len(source), len(classes))
        evaluation = COCOeval(truth, detections, "bbox")
        evaluation.params.areaRng = [[0, 2]]
        evaluation.params.areaRngLbl = ["all"]
        evaluation.params.maxDets = [observed["scores"].shape[1]]
        evaluation.evaluate()
        evaluation.accumulate()
    return evaluation


def _detected_annotations(observed: Observed) -> Iterator[_Annotation]:
    for image, count in enumerate(observed["count"]):
        labels = observed["classes"][image, :count]
        boxes = observed["boxes"][image, :count]
        scores = observed["scores"][image, :count]
        for label, box, score in zip(labels, boxes, scores, strict=True):
            yield _annotation(image, label, box, score=float(score))


def _true_annotations(source: Source) -> Iterator[_Annotation]:
    for image, example in enumerate(source.select(BOX_FIELDS).examples()):
        labels = example[BOX_LABEL]
        # A flag's field is empty where the writer stored none.
        is_crowd, is_difficult = (
            example[flag] if len(example[flag]) else [0] * len(labels) for flag in BOX_FLAGS
        )
        for index, box in enumerate(true_boxes(example)):
            has_area = (box[2:] > box[:2]).all()
            if not has_area:
                continue
            annotation = _annotation(image, labels[index], box, iscrowd=int(is_crowd[index]))
            if is_difficult[index]:
                # As in VOC, finding a difficult object neither helps nor hurts. pycocotools
                # ignores a box in that way when its area is out of range.
                annotation["area"] = -1
            yield annotation


def _annotation(image: int, label: int, box: np.ndarray, **extra: float) -> _Annotation:
    xmin, ymin, xmax, ymax = box.tolist()
    bbox = [xmin, ymin, xmax - xmin, ymax - ymin]
    return {"image_id": image, "category_id": int(label), "bbox": bbox, "area": 1, **extra}


def _as_coco(annotations: list[_Annotation], image_count: int, class_count: int) -> COCO:
    coco = COCO()
    coco.dataset = {
        "images": [{"id": number} for number in range(image_count)],
        "categories": [{"id": number} for number in range(class_count)],
        "annotations": [{**box, "id": number} for number, box in enumerate(annotations, 1)],
    }
    coco.createIndex()
    return coco
