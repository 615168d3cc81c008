"""COCO average precision, by pycocotools, against every box of the ground truth."""

import contextlib
import io
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from data_io.schema import BOX_EDGES, BOX_FLAGS, BOX_LABEL
from data_io.sources.source import Example, Source
from tasks.protocols import Observed, Resummarize

BOX_FIELDS = (*BOX_EDGES, BOX_LABEL, *BOX_FLAGS)


def true_boxes(example: Example) -> np.ndarray:
    return np.clip(np.stack([example[edge] for edge in BOX_EDGES], axis=1).astype(float), 0, 1)


def _matched(observed: Observed, source: Source, classes: Sequence[str]) -> COCOeval:
    """Overlap does not change with an axis's scale, so boxes stay fractions of their image."""
    detections = [
        _annotation(image, label, box, score=float(score))
        for image, count in enumerate(observed["count"])
        for label, box, score in zip(
            *(observed[name][image, :count] for name in ("classes", "boxes", "scores")), strict=True
        )
    ]
    with contextlib.redirect_stdout(io.StringIO()):  # It prints its progress.
        sets = (
            _coco(found, len(source), len(classes)) for found in (list(_truth(source)), detections)
        )
        evaluation = COCOeval(*sets, "bbox")
        evaluation.params.areaRng, evaluation.params.areaRngLbl = [[0, 2]], ["all"]
        evaluation.params.maxDets = [observed["scores"].shape[1]]
        evaluation.evaluate()
        evaluation.accumulate()
    return evaluation


def average_precision(observed: Observed, source: Source, classes: Sequence[str]) -> dict[str, Any]:
    # [overlap threshold, recall, class], with -1 for a class that has no true box.
    precision = _matched(observed, source, classes).eval["precision"][..., 0, 0]

    def figures(values: np.ndarray) -> dict[str, float | None]:
        parts = {"ap": values, "ap50": values[0], "ap75": values[5]}
        return {
            name: float(p[p >= 0].mean()) if (p >= 0).any() else None for name, p in parts.items()
        }

    per_class = {name: figures(precision[..., nth]) for nth, name in enumerate(classes)}
    return {**figures(precision), "per_class": per_class}


def resummarizer(observed: Observed, source: Source, classes: Sequence[str]) -> Resummarize:
    """COCO's own rule, with each image counted so many times."""
    found = list(filter(None, _matched(observed, source, classes).evalImgs))
    by_class = [_Curve([x for x in found if x["category_id"] == n]) for n in range(len(classes))]

    def figures(times: np.ndarray) -> dict[str, float | None]:
        each = [areas for curve in by_class if (areas := curve.areas(times)) is not None]
        areas = np.mean(each, axis=0) if each else np.full(10, np.nan)
        return {"ap": areas.mean(), "ap50": areas[0], "ap75": areas[5]}

    return figures


class _Curve:
    """One class's detections from the best down, and which are right at each overlap."""

    def __init__(self, images: Sequence[dict[str, Any]]) -> None:
        self._images = np.array([x["image_id"] for x in images], int)
        self._true = np.array([(np.array(x["gtIgnore"]) == 0).sum() for x in images])
        order = np.argsort([-score for x in images for score in x["dtScores"]], kind="stable")
        self._image_of = np.repeat(self._images, [len(x["dtScores"]) for x in images])[order]
        matched, ignored = (
            np.hstack([np.zeros((10, 0)), *(x[key] for x in images)])[:, order] > 0
            for key in ("dtMatches", "dtIgnore")
        )
        self._right, self._counted = matched & ~ignored, ~ignored

    def areas(self, times: np.ndarray) -> np.ndarray | None:
        if not (true := self._true @ times[self._images]):
            return None
        right, claimed = (
            np.cumsum(x * times[self._image_of], 1) for x in (self._right, self._counted)
        )
        precision = np.pad(right / np.maximum(claimed, 1e-9), [(0, 0), (0, 1)])
        best = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
        places = (np.searchsorted(row / true, np.linspace(0, 1, 101)) for row in right)
        return np.array([row[own].mean() for row, own in zip(best, places, strict=True)])


def disagreements(observed: Observed, source: Source, classes: Sequence[str]) -> np.ndarray:
    """For each image: the best score of a detection without a label, and its labels not found."""
    found = np.zeros((len(source), 2))
    for one in filter(None, _matched(observed, source, classes).evalImgs):
        is_spare = (one["dtMatches"][0] == 0) & ~one["dtIgnore"][0].astype(bool)
        own = found[one["image_id"]]
        own[0] = np.array(one["dtScores"])[is_spare].max(initial=own[0])
        own[1] += ((one["gtMatches"][0] == 0) & (np.array(one["gtIgnore"]) == 0)).sum()
    return found


def _truth(source: Source) -> Iterator[dict[str, Any]]:
    for image, example in enumerate(source.select(BOX_FIELDS).examples()):
        labels = example[BOX_LABEL]
        crowd, difficult = (example[f] if len(example[f]) else [0] * len(labels) for f in BOX_FLAGS)
        for nth, box in enumerate(true_boxes(example)):
            if (box[2:] > box[:2]).all():
                # As in VOC, finding a difficult object neither helps nor hurts. pycocotools
                # ignores a box in that way when its area is out of range.
                area = {"area": -1} if difficult[nth] else {}
                yield _annotation(image, labels[nth], box, iscrowd=int(crowd[nth]), **area)


def _annotation(image: int, label: int, box: np.ndarray, **more: float) -> dict[str, Any]:
    xmin, ymin, xmax, ymax = box.tolist()
    bbox = [xmin, ymin, xmax - xmin, ymax - ymin]
    return {"image_id": image, "category_id": int(label), "bbox": bbox, "area": 1, **more}


def _coco(annotations: list[dict[str, Any]], images: int, classes: int) -> COCO:
    coco = COCO()
    coco.dataset = {
        "images": [{"id": number} for number in range(images)],
        "categories": [{"id": number} for number in range(classes)],
        "annotations": [{**found, "id": number} for number, found in enumerate(annotations, 1)],
    }
    coco.createIndex()
    return coco
