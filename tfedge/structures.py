"""The data structures that stages exchange: labeled examples, raw predictions and results.

Every box is (x0, y0, x1, y1), measured between pixel edges, in the format that its type names.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import cv2
import numpy as np

from tfedge.imaging.drawing import draw_overlay
from tfedge.imaging.masks import compute_mask_boxes, compute_region_mask
from tfedge.imaging.metadata import Metadata
from tfedge.imaging.orientation import apply_orientation, orient_boxes, orient_size
from tfedge.imaging.provenance.examination import examine_provenance
from tfedge.imaging.provenance.fields import (
    DEFAULT_PROVENANCE,
    ContentCredentials,
    GpsPosition,
    ProvenanceOptions,
)
from tfedge.imaging.reading import StoredImage
from tfedge.imaging.sizing import JPEG_MCU_SIZE

type PixelBox = tuple[int, int, int, int]  # Integer pixels; x1 and y1 are exclusive.
type PixelBoxes = np.ndarray  # float32 (N, 4), in pixels.
type NormalizedBoxes = np.ndarray  # (N, 4) in [0, 1], relative to the image's width and height.

# Each evidence type's `tfedge.models.branch.Branch`, as an entry point, so that clients need no
# Keras. Exports encode a type as its index in `EVIDENCE_TYPES`, so new types are appended.
BRANCH_REGISTRY = {
    "copy": "tfedge.models.copy_move.branch:CopyMoveBranch",
    "trace": "tfedge.models.trace.branch:TraceBranch",
}
EVIDENCE_TYPES = ("seam", *BRANCH_REGISTRY)  # "seam" is the R-CNN's.

DEFAULT_THRESHOLD = 0.5  # Also the fixed threshold of `generated` and of `redactions`.
EMPTY_HEATMAP = np.zeros((1, 1), np.uint8)
EMPTY_BOXES = np.zeros((0, 4), np.float32)


class Content:
    """Bit flags for pixel content that is not tampering. Saved models depend on their order."""

    REDACTION = 1  # Blur, pixelation or a solid box.
    OVERLAY = 2  # A caption, a date or GPS stamp, or a watermark.
    DECODED = 4  # The output of a generative model's decoder.
    SYNTHESIZED = 8  # Part of a fully generated image.


CONTENT_FLAGS = (Content.REDACTION, Content.OVERLAY, Content.DECODED, Content.SYNTHESIZED)


@dataclass(frozen=True)
class Example:
    """A labeled image. `mask` and `boxes` are None if unannotated, and empty if it is authentic."""

    pixels: np.ndarray  # uint8 (H, W, 3), as stored
    tampered: bool
    mask: np.ndarray | None = None  # bool (H, W), True where tampered
    boxes: PixelBoxes | None = None
    manipulation_type: str = ""  # "splice", "copy-move", "removal", "untouched", or "" if unknown
    name: str = field(default="", compare=False)  # The path of the image file, if there is one.
    stored_image: StoredImage | None = field(default=None, compare=False, repr=False)  # That file.
    source: str = field(default="", compare=False)  # Equal for examples derived from one image.
    ignored: np.ndarray | None = None  # bool (H, W), True where losses and metrics skip `mask`
    content: np.ndarray | None = None  # uint8 (H, W) `Content` flags, in synthetic examples

    @classmethod
    def from_mask(
        cls, pixels: np.ndarray, mask: np.ndarray, manipulation_type: str = "", source: str = ""
    ) -> Example:
        """Create an example whose label and boxes are derived from a bool `mask` (H, W)."""
        boxes = compute_mask_boxes(mask)
        return cls(pixels, bool(mask.any()), mask, boxes, manipulation_type, source=source)

    @classmethod
    def create_authentic(cls, pixels: np.ndarray, source: str = "") -> Example:
        """Create an example with an empty mask and no boxes."""
        return cls.from_mask(pixels, np.zeros(pixels.shape[:2], bool), "untouched", source)

    @property
    def annotation(self) -> str:
        """The annotation level: "mask", "boxes" or "label". An authentic image has "label"."""
        if not self.tampered or self.boxes is None:
            return "label"
        return "boxes" if self.mask is None else "mask"

    def to_stored_image(self) -> StoredImage:
        """Return a predictor's input, which includes the file if `pixels` are unmodified."""
        if self.stored_image and self.stored_image.pixels is self.pixels:
            return self.stored_image
        return StoredImage(self.pixels)

    def with_resized_pixels(self, pixels: np.ndarray) -> Example:
        """Replace the image with its resized version `pixels`, and scale the annotations."""
        size, boxes = pixels.shape[1::-1], self.boxes
        masks: dict[str, Any] = {
            name: cv2.resize(mask * np.uint8(255), size, interpolation=cv2.INTER_AREA) > 127
            for name, mask in self._get_masks().items()
        }
        if boxes is not None:
            boxes = boxes * np.tile(np.divide(size, self.pixels.shape[1::-1]), 2).astype(np.float32)
        return replace(self, pixels=pixels, boxes=boxes, stored_image=None, **masks)

    def crop_window(self, side: int) -> Example:
        """Crop to at most `side` x `side` pixels around the first box, on the JPEG grid.

        A tampered example without boxes is not cropped, since its region could be lost.
        """
        size = np.array(self.pixels.shape[1::-1])
        if size.max() <= side or (self.tampered and self.boxes is None):
            return self
        boxes = EMPTY_BOXES if self.boxes is None else self.boxes
        center = boxes[0].reshape(2, 2).mean(axis=0) if len(boxes) else size / 2
        corner = np.clip(center - side / 2, 0, np.maximum(size - side, 0)).astype(int)
        left, top = corner = corner // JPEG_MCU_SIZE * JPEG_MCU_SIZE
        window = np.s_[top : top + side, left : left + side]
        pixels = self.pixels[window].copy()
        masks: dict[str, Any] = {name: m[window].copy() for name, m in self._get_masks().items()}
        boxes = np.clip(boxes - np.tile(corner, 2), 0, np.tile(pixels.shape[1::-1], 2))
        boxes = boxes[(boxes[:, 2:] > boxes[:, :2]).all(axis=1)].astype(np.float32)
        return replace(self, pixels=pixels, boxes=boxes, stored_image=None, **masks)

    def render_tile(self, side: int) -> np.ndarray:
        """Draw the mask and boxes over the image: uint8 (side, side, 3)."""
        return draw_overlay(self.pixels, self.mask, () if self.boxes is None else self.boxes, side)

    def _get_masks(self) -> dict[str, np.ndarray]:
        masks = {"mask": self.mask, "ignored": self.ignored}
        return {name: mask for name, mask in masks.items() if mask is not None}


class Predictions(NamedTuple):
    """A predictor's output for one image, before thresholding and in the stored orientation."""

    score: float | None = None  # None from a predictor that outputs only a heatmap.
    boxes: NormalizedBoxes = EMPTY_BOXES  # (R, 4), by descending score
    box_scores: np.ndarray = np.zeros(0)  # (R,); the first equals `score`, and 0 marks padding
    raw_heatmap: np.ndarray = EMPTY_HEATMAP  # uint8 (h, w) probabilities, at any resolution
    evidence: np.ndarray = np.zeros(0, int)  # (R,) indices into `EVIDENCE_TYPES`
    copy_of: NormalizedBoxes = EMPTY_BOXES  # (R, 4): the source region of each copy
    source_heatmap: np.ndarray = EMPTY_HEATMAP  # Like `raw_heatmap`, for the source regions.
    model_id: str | None = None  # Identifies the weights, if an export reports it.
    generated_score: float | None = None  # None from a predictor without the generated branch.
    redaction_boxes: NormalizedBoxes = EMPTY_BOXES  # (N, 4)
    redaction_scores: np.ndarray = np.zeros(0)  # (N,); 0 marks padding

    @classmethod
    def from_heatmap(cls, raw_heatmap: np.ndarray) -> Predictions:
        """Create the output of a predictor that has no score and no boxes."""
        return cls(raw_heatmap=raw_heatmap)

    @classmethod
    def from_batch(cls, batch: dict[str, Any]) -> Predictions:
        """Take the first image of a batch with `TENSOR_FIELDS` and any `OPTIONAL_TENSOR_FIELDS`."""
        names = (*TENSOR_FIELDS, *(batch.keys() & OPTIONAL_TENSOR_FIELDS))
        arrays = {name: np.asarray(batch[name])[0] for name in names}
        values: dict[str, Any] = {name: v if v.ndim else float(v) for name, v in arrays.items()}
        return cls(**values)


# The fields before `model_id`, which every graph outputs, and those after it.
TENSOR_FIELDS = Predictions._fields[: Predictions._fields.index("model_id")]
OPTIONAL_TENSOR_FIELDS = Predictions._fields[len(TENSOR_FIELDS) + 1 :]


@dataclass(frozen=True)
class Region:
    """A tampered region. With `evidence` "copy", `copy_of` is the box of its source."""

    box: PixelBox
    score: float
    evidence: str = EVIDENCE_TYPES[0]
    copy_of: PixelBox | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON types."""
        return vars(self) | {"box": list(self.box), "copy_of": self.copy_of and list(self.copy_of)}


@dataclass(frozen=True)
class Redaction:
    """Blur, pixelation or a solid box. It does not count as tampering."""

    box: PixelBox
    score: float

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON types."""
        return {"box": list(self.box), "score": self.score}


@dataclass(frozen=True)
class Result:
    """The thresholded prediction for one image. Sizes, boxes and masks are upright, as displayed.

    Attributes:
        model: The predictor's name.
        width: In pixels.
        height: In pixels.
        tampered: The predicted label, or None from a predictor that outputs only a heatmap.
        score: In [0, 1], or None where `tampered` is.
        regions: By descending score. Empty exactly when not `tampered`.
        raw_heatmap: uint8 (h, w) probabilities, at the predictor's resolution.
        source_heatmap: Like `raw_heatmap`, for the source regions of copies.
        metadata: Read from the file. It never affects a score.
        page: The page number, from 1, in a file of several images.
        model_id: Identifies the weights, if an export reports it.
        generated: Whether the image is fully generated, or None without the generated branch.
        generated_score: In [0, 1], or None where `generated` is.
        redactions: By descending score.
        inconclusive: Why a negative result would mean little: a key of `INCONCLUSIVE_REASONS`,
            or None. It depends only on the input, so a tampered image can have it too.
        jpeg_quality: Estimated on libjpeg's scale of 1 to 100, or None for other formats.
        metadata_flags: Keys of `METADATA_FLAGS`.
        content_credentials: None if the file has no C2PA manifest.
        gps: The EXIF position, if `ProvenanceOptions.gps` requested it.
    """

    model: str
    width: int
    height: int
    tampered: bool | None
    score: float | None
    regions: tuple[Region, ...]
    raw_heatmap: np.ndarray = field(repr=False, compare=False)
    source_heatmap: np.ndarray = field(
        default_factory=EMPTY_HEATMAP.copy, repr=False, compare=False
    )
    metadata: Metadata = field(default=Metadata(), compare=False)
    page: int | None = None
    model_id: str | None = field(default=None, compare=False)
    generated: bool | None = None
    generated_score: float | None = None
    redactions: tuple[Redaction, ...] = ()
    inconclusive: str | None = field(default=None, compare=False)
    jpeg_quality: int | None = field(default=None, compare=False)
    metadata_flags: tuple[str, ...] = field(default=(), compare=False)
    content_credentials: ContentCredentials | None = field(default=None, compare=False)
    gps: GpsPosition | None = field(default=None, compare=False)

    @classmethod
    def from_predictions(
        cls,
        model: str,
        predictions: Predictions,
        image: StoredImage,
        threshold: float,
        provenance: ProvenanceOptions = DEFAULT_PROVENANCE,
    ) -> Result:
        """Threshold `predictions`, and convert them to the pixels of the upright image.

        Args:
            model: The predictor's name.
            predictions: The predictor's output for `image`.
            image: Provides the size, orientation and metadata.
            threshold: The minimum score of a tampered image, and of a region.
            provenance: Selects the trust list, and whether the result has `gps`.
        """
        orientation = image.orientation
        score, generated_score = predictions.score, predictions.generated_score
        height, width = orient_size(image.pixels.shape[0], image.pixels.shape[1], orientation)
        boxes, source_boxes, redaction_boxes = (
            denormalize_boxes(orient_boxes(normalized, orientation), width, height)
            for normalized in (predictions.boxes, predictions.copy_of, predictions.redaction_boxes)
        )
        types = [EVIDENCE_TYPES[index] for index in predictions.evidence]
        copy_of = [box if t == "copy" else None for box, t in zip(source_boxes, types, strict=True)]
        regions = map(Region, boxes, predictions.box_scores.tolist(), types, copy_of, strict=True)
        scored_boxes = zip(redaction_boxes, predictions.redaction_scores.tolist(), strict=True)
        redactions = (Redaction(box, s) for box, s in scored_boxes if s >= DEFAULT_THRESHOLD)
        raw_heatmap, source_heatmap = (
            np.ascontiguousarray(apply_orientation(heatmap, orientation))
            for heatmap in (predictions.raw_heatmap, predictions.source_heatmap)
        )
        return cls(
            model,
            width,
            height,
            tampered=None if score is None else score >= threshold,
            score=score,
            regions=tuple(region for region in regions if region.score >= threshold),
            raw_heatmap=raw_heatmap,
            source_heatmap=source_heatmap,
            model_id=predictions.model_id,
            generated=None if generated_score is None else generated_score >= DEFAULT_THRESHOLD,
            generated_score=generated_score,
            redactions=tuple(sorted(redactions, key=lambda redaction: -redaction.score)),
            **examine_provenance(image, provenance),
        )

    @classmethod
    def from_dict(cls, row: Mapping[str, Any], raw_heatmap: np.ndarray = EMPTY_HEATMAP) -> Result:
        """Invert `to_dict`. Fields that an earlier release did not write take their defaults."""
        values = {name: row[name] for name in ("model", "width", "height", "tampered", "score")}
        optional_names = "page", "generated", "generated_score", "inconclusive", "jpeg_quality"
        values |= {name: row.get(name) for name in optional_names}
        values["metadata_flags"] = tuple(row.get("metadata_flags") or ())
        for name, value_type in ("content_credentials", ContentCredentials), ("gps", GpsPosition):
            values[name] = value_type(**row[name]) if row.get(name) else None
        values["regions"] = tuple(
            Region(tuple(r["box"]), r["score"], r["evidence"], r["copy_of"] and tuple(r["copy_of"]))
            for r in row["regions"]
        )
        redactions = (Redaction(tuple(r["box"]), r["score"]) for r in row.get("redactions", ()))
        metadata = Metadata(*(row[name] for name in Metadata._fields))
        return cls(
            **values, raw_heatmap=raw_heatmap, metadata=metadata, redactions=tuple(redactions)
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON types, without the heatmaps and `model_id`."""
        return {
            "model": self.model,
            "width": self.width,
            "height": self.height,
            "tampered": self.tampered,
            "score": self.score,
            "regions": [region.to_dict() for region in self.regions],
            "generated": self.generated,
            "generated_score": self.generated_score,
            "redactions": [redaction.to_dict() for redaction in self.redactions],
            **self.metadata._asdict(),
            "inconclusive": self.inconclusive,
            "jpeg_quality": self.jpeg_quality,
            "metadata_flags": list(self.metadata_flags),
            "content_credentials": self.content_credentials and self.content_credentials._asdict(),
            "gps": self.gps and self.gps._asdict(),
        } | ({"page": self.page} if self.page else {})

    def include_source_regions(self) -> Result:
        """Return a result in which the source of each copy also counts as tampered."""
        sources = [replace(region, box=region.copy_of) for region in self.regions if region.copy_of]
        regions = tuple(sorted([*self.regions, *sources], key=lambda region: -region.score))
        resized = cv2.resize(self.source_heatmap, self.raw_heatmap.shape[::-1])
        return replace(self, regions=regions, raw_heatmap=np.maximum(self.raw_heatmap, resized))

    @property
    def declares_ai(self) -> bool:
        """Whether the file's metadata declares AI generation or editing. It affects no score."""
        return self.metadata.declares_ai

    @property
    def is_inconclusive(self) -> bool:
        """Whether the result is negative, on an input in which tampering is usually missed."""
        return self.tampered is False and self.inconclusive is not None

    @property
    def label_scores(self) -> dict[str, float | None]:
        """The predicted labels and their scores, with positive labels first."""
        generated = {"generated": self.generated_score} if self.generated else {}
        if self.tampered:
            return {"tampered": self.score} | generated
        label = "map only, no verdict" if self.tampered is None else "no tampering found"
        return generated | {"inconclusive" if self.is_inconclusive else label: self.score}

    @property
    def priority(self) -> tuple[int, float]:
        """An ascending sort key: negatives, then generated, then tampered, each by its score."""
        if self.generated and not self.tampered:
            return 1, self.generated_score or 0
        return 2 if self.tampered else 0, self.score or 0

    @property
    def heatmap(self) -> np.ndarray:
        """The raw probability map, independent of the threshold: float32 (height, width)."""
        return self.heatmap_uint8 / np.float32(255)

    @property
    def heatmap_uint8(self) -> np.ndarray:
        """`heatmap` scaled to [0, 255]."""
        return cv2.resize(self.raw_heatmap, (self.width, self.height))

    @property
    def mask(self) -> np.ndarray:
        """The tampered pixels, which exceed 0.5: float32 (height, width).

        It is zero outside `regions`, and exceeds 0.5 somewhere in each of them. From a predictor
        that outputs only a heatmap, it equals `heatmap`.
        """
        return self.mask_uint8 / np.float32(255)

    @property
    def mask_uint8(self) -> np.ndarray:
        """`mask` scaled to [0, 255], in a quarter of the memory."""
        return self.render_mask(self.width, self.height)

    def render_mask(self, width: int, height: int) -> np.ndarray:
        """Compute `mask_uint8` as (height, width). Each region keeps at least one pixel."""
        heatmap = cv2.resize(self.raw_heatmap, (width, height))
        if self.tampered is None:
            return heatmap
        boxes = np.reshape([region.box for region in self.regions], (-1, 4))
        normalized_boxes = boxes / np.tile([self.width, self.height], 2)
        return compute_region_mask(heatmap, denormalize_boxes(normalized_boxes, width, height))


def denormalize_boxes(boxes: NormalizedBoxes, width: int, height: int) -> list[PixelBox]:
    """Convert `boxes` to integer pixels, inside the image and at least one pixel in size."""
    size = np.array([width, height])
    corners = (boxes * np.tile(size, 2)).round()
    starts = corners[:, :2].clip(0, size - 1)
    ends = corners[:, 2:].clip(starts + 1, size)
    return [tuple(box) for box in np.hstack([starts, ends]).astype(int).tolist()]
