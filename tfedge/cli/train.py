"""`tfedge train`."""

import argparse
import sys
from collections.abc import Callable
from dataclasses import fields
from functools import partial

from tfedge.cli.main import run_entry_point
from tfedge.cli.options import add_mix_option
from tfedge.models.config import FILTERS
from tfedge.models.presets import PRESETS, RESNET_DEPTHS
from tfedge.training import config
from tfedge.training.config import TrainConfig


def add_arguments(parser: argparse.ArgumentParser) -> None:
    toggle = argparse.BooleanOptionalAction
    add = parser.add_argument_group("data").add_argument
    add("records", nargs="*", metavar="RECORDS", help="TFRecords from `convert` or `synth`")
    add("--photos", metavar="DIR", help="authentic images, for on-the-fly synthesis of forgeries")
    add("--weights", type=float, nargs="+", metavar="W", help="sampling weights, --photos last")
    add("--validation", metavar="RECORDS", help="replaces the sources' validation splits")
    add("--validation-size", type=int, metavar="N", help="images scored each epoch (%(default)s)")
    add("--size", dest="sizes", type=int, nargs="+", metavar="PX", help="crop side lengths (256)")
    add("--no-flip", dest="flip", action="store_false", help="do not flip records horizontally")
    add("--degrade", action="store_true", help="add random noise, blur and JPEG compression")
    add("--recipe", choices=("full", "paper"), help="the generator for --photos (the preset's)")
    add_mix_option(add)

    add = parser.add_argument_group("model").add_argument
    add("--preset", choices=PRESETS, help="build it with pretrained backbones (%(default)s)")
    add("--init", metavar="MODEL", help="fine-tune this instead; 'default' is the pretrained model")
    add("--rgb-weights", metavar="SOURCE", help="a .safetensors file, Hugging Face name or random")
    add("--edge-weights", metavar="SOURCE", help="the same, for the edge stream")
    add("--max-pixels", type=int, metavar="N", help="downscale images to this area (the model's)")
    add("--copy-search", action=toggle, help="add or remove the copy-move branch (the model's)")
    add("--trace", action=toggle, help="the same, for the trace branch")
    add("--freeze-rgb", action="store_true", help="freeze the RGB backbone; much faster")
    add("--lora-rank", type=int, metavar="N", help="train the ViT through adapters of this rank")

    add = parser.add_argument_group("overrides for paper, rgbn and faster-rcnn").add_argument
    add("--depth", type=int, choices=RESNET_DEPTHS, help="of the ResNets (101)")
    add("--short-side", type=int, metavar="PX", help="also scales anchors and RoI counts (600)")
    add("--filters", nargs="+", choices=FILTERS, help="the input filters of the second stream")
    add("--conv5", choices=("shared", "roi"), help="run it once, or on each RoI as RGB-N does")
    add("--roi-max-pool", action="store_true", help="resize RoIs to 14x14, then max-pool")
    add("--box-fit", action="store_true", help="add the RGB box head's logit to the class logit")
    add("--roi-width", type=int, metavar="N", help="the fused vector has N² entries (128)")
    add("--roi-samples", type=int, metavar="N", help="RoIs per image in the loss (64)")
    add("--nms-iou", type=float, metavar="IOU", help="of the final NMS (0.5)")

    description = "The paper's presets default to 120 epochs of 1000 uncropped images, with SGD."
    rate_help = (
        f"calibrate to this rate, or fail ({config.DEFAULT_FALSE_POSITIVE_RATE} if possible)"
    )
    add = parser.add_argument_group("run", description).add_argument
    add("--out", required=True, metavar="RUN", help="the run directory; repeat a command to resume")
    add("--epochs", type=int, metavar="N", help="(10)")
    add("--steps", type=int, metavar="N", help="per epoch (100)")
    add("--batch-size", type=int, metavar="N", help="across all devices (16)")
    add("--optimizer", choices=config.PEAK_RATES, help="(muon)")
    add("--learning-rate", type=float, metavar="RATE", help="(muon: 2e-3, or 5e-4 with --init)")
    add("--false-alarms", type=float, metavar="RATE", help=rate_help)
    add("--allow-outliers", action="store_true", help="let outliers set the operating point")
    add("--precision", choices=config.PRECISIONS, help="(%(default)s)")
    add("--xla", action=toggle, help="(on for one GPU)")
    add("--strategy", choices=config.STRATEGIES, help="for several GPUs or machines (%(default)s)")
    add("--seed", type=int, help="(%(default)s)")
    optional_fields = (field for field in fields(TrainConfig) if field.name != "out")
    parser.set_defaults(**{field.name: field.default for field in optional_fields})


def run(options: argparse.Namespace) -> None:
    from tfedge.training.run import train

    _call_fit(train, options)


def train_command(fit: Callable[[TrainConfig, int], object]) -> int:
    """Parse `sys.argv` as `tfedge train` does, and call a custom training function.

    Args:
        fit: Takes the config and the `verbose` argument of `model.fit`. Its return value is
            printed; a `TfedgeError` is printed as one line.

    Returns:
        The exit status.
    """
    parser = argparse.ArgumentParser(description="Train or fine-tune a detector.")
    add_arguments(parser)
    parser.set_defaults(run=partial(_call_fit, fit))
    return run_entry_point(parser)


def _call_fit(fit: Callable[[TrainConfig, int], object], options: argparse.Namespace) -> None:
    values = {field.name: getattr(options, field.name) for field in fields(TrainConfig)}
    values |= {name: tuple(value) for name, value in values.items() if isinstance(value, list)}
    values["plain"] = options.recipe and options.recipe == "paper"
    print(fit(TrainConfig(**values), 1 if sys.stdout.isatty() else 2))
