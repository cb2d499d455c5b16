import pytest

from tests.support.models import tiny_model


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """Its weights are wide enough for the loss to differ between batches, and after an update."""
    return tiny_model(tmp_path_factory.mktemp("llama"), initializer_range=0.2, tie_word_embeddings=True)
