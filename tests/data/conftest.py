import pytest

from tests.support import create_box_mask, create_test_image, save_test_image


@pytest.fixture(name="source_directory")
def write_imd2020_dataset(tmp_path):
    """Ten source images and their forgeries, in the IMD2020 layout, of mixed sizes and formats."""
    for index in range(10):
        size = (1200, 900) if index == 0 else (50 + 20 * index, 128)
        save_test_image(tmp_path / f"in/{index}/{index}_orig.jpg", create_test_image(*size, index))
        save_test_image(tmp_path / f"in/{index}/forged.tif", create_test_image(*size, index + 50))
        save_test_image(
            tmp_path / f"in/{index}/forged_mask.png", create_box_mask((16, 8, 56, 40), *size)
        )
    return tmp_path / "in"
