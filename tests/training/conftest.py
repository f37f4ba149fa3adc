import keras
import pytest

import tfedge
from tests.support import create_once
from tfedge.models.serialization import save_model


@pytest.fixture(scope="session")
def untrained_model_path(session_directory):
    """The `tiny` preset with seeded random weights."""

    def save_untrained_model(path):
        keras.utils.set_random_seed(0)
        save_model(tfedge.build("tiny"), path)

    return create_once(session_directory / "untrained.keras", save_untrained_model)
