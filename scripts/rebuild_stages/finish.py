"""The last stage of scripts/rebuild.py: the copy verifier, the probe, fusion and calibration."""

from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

import numpy as np

import tfedge
from rebuild_stages.cache import OutputCache
from rebuild_stages.copy_fusion import fit_copy_fusion
from rebuild_stages.copy_verifier import train_copy_branch
from rebuild_stages.networks import NETWORKS, assign_arrays, read_shared_weights
from rebuild_stages.probe import train_probe
from rebuild_stages.sources import RebuildSources
from tfedge.data.synthesis import synthesize_example
from tfedge.data.synthesis.pool import PhotoPool, SourceImage
from tfedge.imaging.reading import read_image
from tfedge.inference.local import LocalDetector
from tfedge.inference.mask_fitting import fit_mask_gain
from tfedge.inference.operating_point import (
    Label,
    compute_best_effort_calibration,
    compute_calibration,
)
from tfedge.layers.core import get_named_weights
from tfedge.models.detector import Detector
from tfedge.models.large import PROBE_WEIGHT_PREFIXES, add_probe
from tfedge.models.serialization import copy_model, require_detector, save_model
from tfedge.structures import Example
from tfedge.training import refit
from tfedge.training.calibration import get_operating_points
from tfedge.training.content_run import equalize_image

FALSE_POSITIVE_RATES = {"tampered": 0.04, "generated": 0.015}
# The probe alone: fitting the other features too adds false positives on professional images.
PROBE_COEFFICIENTS = [0, 0, 0, 1, 0]
GAIN_EXAMPLE_COUNT = 160
# A fine-tuned R-CNN is averaged with its initial weights, to limit forgetting.
INITIAL_FRACTION = 0.4
MAX_FUSION_IMAGES = 300
EQUALIZED_SIDE_LENGTH = 512


def finish_model(
    sources: RebuildSources,
    work_directory: Path,
    keep: Collection[str],
    scale: float,
    initial_model: Path | None,
) -> None:
    """Write default.keras and large.npz. The last three arguments are rebuild.py's options."""
    model = _assemble_networks(work_directory, keep, initial_model)
    splits = sources.authentic
    if "copy" not in keep:
        branch = train_copy_branch(PhotoPool(splits.training), work_directory / "copy", scale)
        model.copy_search.set_weights(branch.get_weights())
        fit_copy_fusion(model, PhotoPool(splits.fusion), work_directory / "copy/scene")
    model = copy_model(copy_model(model, "float16"))  # Calibrate the weights as they are stored.
    large = add_probe(model)
    train_probe(large.probe, sources, work_directory, min(scale**0.5, 1))
    large = copy_model(copy_model(large, "float16"))
    held_out = splits.fusion[:: -(-len(splits.fusion) // MAX_FUSION_IMAGES)]
    calibration_images = [*map(SourceImage, sources.calibration), *_select_readable(held_out)]
    # One pass serves both models, whose outputs differ only in the probe's feature.
    authentic, equalized = collect_held_out_outputs(
        large, work_directory, calibration_images, held_out, sources.generated_held_out
    )
    calibrate = compute_calibration if scale >= 1 else compute_best_effort_calibration

    def calibrate_label(detector: Detector, label: Label, outputs: refit.BranchOutputs) -> None:
        rate = FALSE_POSITIVE_RATES[label]
        print(calibration := calibrate(outputs.score_images(detector, label), 0.0, rate))
        get_operating_points(detector)[label].assign(calibration.operating_point)

    large.generated_fusion.coefficients.assign(PROBE_COEFFICIENTS)
    calibrate_label(large, "generated", authentic)
    refit.fit_generated_fusion(model, refit.ClassOutputs(*map(_drop_probe_feature, equalized)))
    calibrate_label(model, "generated", _drop_probe_feature(authentic))
    refit.apply_shifts(model, shifts := refit.compute_shifts(authentic))
    calibrate_label(model, "tampered", authentic.shift_logits(shifts))
    pool = PhotoPool(held_out)
    fit_mask_gain(model, (synthesize_example(pool, seed) for seed in range(GAIN_EXAMPLE_COUNT)))
    save_model(model, work_directory / "default.keras", half=True)
    weights = get_named_weights(large)
    arrays = {key: weights[key].numpy() for key in weights if key.startswith(PROBE_WEIGHT_PREFIXES)}
    np.savez(work_directory / "large.npz", allow_pickle=False, **arrays)


def collect_held_out_outputs(
    model: Detector,
    cache_directory: Path,
    calibration_images: Sequence[SourceImage],
    authentic_images: Sequence[SourceImage],
    generated_images: Sequence[SourceImage],
) -> tuple[refit.BranchOutputs, refit.ClassOutputs]:
    """Run `model`, unless its outputs for the same weights and paths are cached.

    Returns:
        The outputs on `calibration_images` as stored, and on the other two groups equalized.
    """
    detector, cache = LocalDetector(model), OutputCache(cache_directory, model)

    def collect_group(
        name: str, images: Sequence[SourceImage], read_examples: Callable[..., Iterator[Example]]
    ) -> refit.BranchOutputs:
        key = repr([image.path for image in images]).encode()
        return cache.load_or_compute(
            f"outputs-{name}", key, lambda: refit.collect_outputs(detector, read_examples(images))
        )

    return collect_group("authentic", calibration_images, _read_stored), refit.ClassOutputs(
        collect_group("generated-resized", generated_images, _read_equalized),
        collect_group("authentic-resized", authentic_images, _read_equalized),
    )


def _assemble_networks(
    work_directory: Path, keep: Collection[str], initial_model: Path | None
) -> Detector:
    model = tfedge.build(tfedge.preset("default", generated=True), pretrained=False)
    if keep:
        pretrained = get_named_weights(tfedge.load_model())
        assign_arrays(model, {name: weight.numpy() for name, weight in pretrained.items()})
    for name in NETWORKS.keys() - keep:
        with np.load(work_directory / f"{name}.npz") as file:
            arrays = {key: values.astype("float32") for key, values in file.items()}
        if name == "scene" and initial_model:
            for key, initial in read_shared_weights(initial_model, arrays).items():
                arrays[key] = INITIAL_FRACTION * initial + (1 - INITIAL_FRACTION) * arrays[key]
        assign_arrays(model, arrays)
    return require_detector(model, "rebuilt")


def _drop_probe_feature(outputs: refit.BranchOutputs) -> refit.BranchOutputs:
    return outputs._replace(generated_features=outputs.generated_features[:, :-1])


def _select_readable(images: Sequence[SourceImage]) -> list[SourceImage]:
    return [image for image in images if image.is_readable()]


def _read_stored(images: Sequence[SourceImage]) -> Iterator[Example]:
    for image in images:
        stored = read_image(image.path)
        yield Example(stored.pixels, False, name=str(image.path), stored_image=stored)


def _read_equalized(images: Sequence[SourceImage]) -> Iterator[Example]:
    for index, image in enumerate(_select_readable(images)):
        pixels = equalize_image(image.read_stored_pixels(), EQUALIZED_SIDE_LENGTH, index)
        yield Example.create_authentic(pixels, str(image.path))
