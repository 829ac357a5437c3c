import pytest

from faceshards.faces.detect import FaceDetector


@pytest.fixture(scope="session")
def detector():
    return FaceDetector("cpu")
