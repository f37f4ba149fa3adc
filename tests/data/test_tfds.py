import numpy as np
import pytest
import tensorflow_datasets as tfds

import tfedge.data.tfds
from tests.support import create_box_mask, create_test_image, encode_test_image, save_test_image


@pytest.fixture(autouse=True)
def disable_gcs(monkeypatch):
    """TFDS would otherwise be free to look up dataset metadata in its public bucket."""
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)


def test_benchmark_builds_from_its_manual_dir(tmp_path):
    mask = create_box_mask((16, 24, 64, 48))
    save_test_image(tmp_path / "manual/coverage/image/1.tif")
    save_test_image(tmp_path / "manual/coverage/image/1t.tif")
    save_test_image(tmp_path / "manual/coverage/mask/1forged.tif", mask)
    builder = tfds.builder("tfedge_coverage", data_dir=tmp_path / "data")
    config = tfds.download.DownloadConfig(manual_dir=tmp_path / "manual", try_download_gcs=False)
    builder.download_and_prepare(download_config=config)
    by_label = {
        example["label"]: example for example in builder.as_dataset("test").as_numpy_iterator()
    }
    np.testing.assert_array_equal(by_label[1]["image"], create_test_image())
    np.testing.assert_array_equal(by_label[1]["mask"][..., 0], mask)
    np.testing.assert_allclose(by_label[1]["boxes"], [[0.25, 0.125, 0.5, 0.5]])
    assert not by_label[0]["mask"].any()


class FakeCoco(tfds.core.GeneratorBasedBuilder):
    """Has the `image` feature and `train` split of TFDS's COCO, without its 25 GB."""

    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        return self.dataset_info_from_configs(
            features=tfds.features.FeaturesDict({"image": tfds.features.Image()})
        )

    def _split_generators(self, manager):
        return {"train": self._generate_examples()}

    def _generate_examples(self):
        yield from (
            (seed, {"image": encode_test_image(create_test_image(seed=seed), "JPEG")})
            for seed in range(3)
        )


def test_tfds_dataset_provides_source_images(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path))
    pool = tfedge.PhotoPool.from_folder("tfds:fake_coco")
    assert {image.path.read_bytes() for image in pool.photos} == {
        encode_test_image(create_test_image(seed=seed), "JPEG") for seed in range(3)
    }
