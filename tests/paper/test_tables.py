"""`tfedge tables`, on small networks and datasets."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tfedge
from tests.support import create_noise_patch_example, create_small_config, save_test_image
from tests.training.helpers import read_history
from tfedge.models import presets
from tfedge.paper import ablations, study

OPTIONS = "--short-side", 64, "--samples", 27, "--batch-size", 1, "--test-images", 4
OPTIONS += "--optimizer", "sgd"
# The other runs only build and save their models, since tracing a train step is slow.
TRAINED_RUNS = {"paper-nist16", "mfcn-nist16"}


@pytest.fixture(autouse=True)
def use_small_networks(monkeypatch):
    backbone = create_small_config("paper").rgb
    monkeypatch.setattr(presets, "create_resnet_config", lambda depth: backbone)
    monkeypatch.setitem(presets.PRESETS, "mfcn", create_small_config("mfcn"))
    monkeypatch.setattr("tfedge.evaluation.evaluator.BOOTSTRAP_SAMPLE_COUNT", 20)


def write_datasets(root):
    """Write 7 forgeries of different sizes in the layouts of CASIA v2, CASIA v1 and NIST16."""
    table = ["TaskID|ProbeFileID|ProbeFileName|ProbeMaskFileName|IsTarget|BaseFileName"]
    for seed in (1, 2, 3, 5, 6, 7, 9):
        example = create_noise_patch_example(seed)
        padding = (0, 9 * seed), (0, 0)
        pixels, mask = np.pad(example.pixels, (*padding, (0, 0))), np.pad(example.mask, padding)
        for dataset, name in (
            ("casia2", f"Tp/Tp_D_NNN_S_N_ani0000{seed}_ani0001{seed}_1000{seed}.jpg"),
            ("casia1", f"Sp/Sp_D_NNN_A_ani000{seed}_ani001{seed}_000{seed}.jpg"),
        ):
            path = save_test_image(root / dataset / name, pixels)
            save_test_image(root / dataset / f"Gt/{path.stem}_gt.png", mask)
        probe_name, mask_name = f"probe/{seed}.jpg", f"reference/manipulation/mask/{seed}.png"
        save_test_image(root / "nist16" / probe_name, pixels)
        save_test_image(root / "nist16" / mask_name, ~mask)
        table.append(f"Manipulation|{seed}|{probe_name}|{mask_name}|Y|world/{seed}.jpg")
    table_path = root / "nist16/reference/manipulation/NC2016-manipulation-ref.csv"
    table_path.write_text("\n".join(table))


@pytest.mark.long_training
def test_benchmarks_pretrain_finetune_evaluate_and_resume(
    cli, image_directory, tmp_path, monkeypatch
):
    configs, output_directory = {}, tmp_path / "out"

    def train_or_build(config, *arguments, **options):
        configs[name := Path(config.out).name] = config
        if name in TRAINED_RUNS:
            return tfedge.train(config, *arguments, **options)
        with tfedge.Run(config) as run:
            model = run.build()
            if config.photos:
                assert run.dataset(model)[0][0].shape == (1, 64, 64, 3)
            return run.save(model, calibrate=False)

    monkeypatch.setattr(study, "train", train_or_build)
    write_datasets(tmp_path)
    command = "tables", image_directory, "--out", output_directory, *OPTIONS
    nist_command = *command, "--nist16", tmp_path / "nist16", "--tables", 3, 6, 7, 8, 9
    monkeypatch.setitem(ablations.ROWS, 3, ablations.ROWS[3][2:3])
    status, output, errors = cli(*nist_command)
    assert status == 0, errors
    assert "Not reproduced: nist16 has 7 of the paper's 564" in output
    assert "casia requires --casia2 --casia1" in output
    [row] = [line for line in output.splitlines() if "mfcn" in line]
    assert row.split()[2] == "-" and row.endswith("0.5705")
    assert json.loads((output_directory / "scores/paper.json").read_text())["tampered"] == 4
    config = configs["paper-nist16-unflipped"]
    assert (config.init, config.flip) == (str(output_directory / "paper/last.keras"), False)
    # One uncropped image per step, whose size varies.
    assert configs["paper-nist16"].sizes == ()
    assert np.isfinite(float(read_history(output_directory / "paper-nist16")[0]["loss"]))
    predictor = tfedge.load(output_directory / "paper-nist16/last.keras")
    assert predictor.detect(np.zeros((96, 128), np.uint8)).raw_heatmap.shape == (64, 85)

    configs.clear()
    assert cli(*nist_command)[1].endswith(output.split("Table 6")[1]) and not configs

    casia_options = "--casia2", tmp_path / "casia2", "--casia1", tmp_path / "casia1"
    status, output, _ = cli(*command, *casia_options, "--tables", 6)
    assert status == 0 and "0.6608 0.5158 0.5794" in output
    records = {config.records for config in configs.values()}
    assert records == {(str(output_directory / "records/casia2"),)}
    metrics = json.loads((output_directory / "scores/paper-on-casia.json").read_text())
    assert metrics["tampered"] == 7
    assert "samples was 27" in cli(*command, "--samples", 8)[2]


def test_ablations_change_one_setting(cli, image_directory, tmp_path, monkeypatch):
    configs = {}

    def record_config(config, *_, **__):
        configs[Path(config.out).name] = replace(config, out="")

    def compute_stub_metrics(self, name, nms_iou=None):
        self.pretrain_model(name)
        return {"box_ap": nms_iou or 0.25}

    monkeypatch.setattr(study, "train", record_config)
    monkeypatch.setattr(study.Study, "evaluate_on_synthetic", compute_stub_metrics)
    status, output, _ = cli("tables", image_directory, "--out", tmp_path, "--scale", "full")
    base = configs["paper"]
    assert (base.depth, base.epochs * base.steps) == (101, 120_000)
    assert (base.sizes, base.optimizer) == ((), "sgd")
    assert configs["log-py"] == replace(base, filters=("log", "py"))
    assert configs["rgbn-max-pool"] == replace(base, preset="rgbn", roi_max_pool=True)
    assert status == 0 and ["0.7", "0.700", "0.7966"] in map(str.split, output.splitlines())
