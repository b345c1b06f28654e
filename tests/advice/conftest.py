from functools import partial

import advised
import pytest


@pytest.fixture
def make(model_folder, encoder_folder):
    return partial(advised.recipe, model_folder, encoder_folder)


@pytest.fixture
def asking(monkeypatch):
    advised.reply_with(monkeypatch, advised.always_asking)
