"""Loading a model asks the Hub for no more than it must."""

import os
import shutil
import socket
import subprocess
import sys

import pytest
import torch

from apprentice.engine.weights import loading
from apprentice.models.encoder import load_encoder

WITH_AVX512 = """
import sys, importlib.abc, importlib.machinery, kernels, torch

class Pretend(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if name == "bitsandbytes.backends.cpu.ops":
            import bitsandbytes.functional
            bitsandbytes.functional.has_avx512bf16 = lambda: True

sys.meta_path.insert(0, Pretend())
kernels.get_kernel = lambda *arguments, **options: sys.exit("It asked the Hub for a kernel.")
from apprentice.engine import model
from apprentice.engine.weights import loading
model.Model(loading.load_network(sys.argv[1], torch.float32), range(9), lora_rank=1)
assert hasattr(sys.modules["bitsandbytes.backends.cpu.ops"], "gemm_4bit_forward_kernel")
"""

OFFLINE = """
import pytest, torch
from apprentice import UserError
from apprentice.engine.weights import loading
loading.load_chat("some/model", loading.load_config("some/model"))
loading.load_network("some/model", torch.float32)
with pytest.raises(UserError, match="not in the cache"):
    loading.load_config("some/other")
"""


def test_bitsandbytes_fetches_no_kernel(model_folder):
    pytest.importorskip("bitsandbytes")
    subprocess.run([sys.executable, "-c", WITH_AVX512, model_folder], check=True)


def test_a_cached_model_loads_without_retries_when_the_hub_is_out_of_reach(model_folder, tmp_path):
    repository, commit = tmp_path / "models--some--model", "0" * 40
    shutil.copytree(model_folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        hub = {
            "HF_ENDPOINT": f"http://127.0.0.1:{deaf.getsockname()[1]}",
            "HF_HUB_CACHE": str(tmp_path),
        }
        ran = subprocess.run(
            [sys.executable, "-c", OFFLINE], env=os.environ | hub, capture_output=True, text=True
        )
    assert ran.returncode == 0 and "Retrying" not in ran.stderr, ran.stderr


def test_transformers_fetches_no_kernel(model_folder, monkeypatch):
    """It would swap in code from the Hub, for a model that is loaded straight onto a GPU."""
    monkeypatch.setattr("transformers.modeling_utils.kernelize", lambda *_, **__: pytest.fail())
    assert not loading.load_network(model_folder, torch.float32).use_kernels
    assert not load_encoder(model_folder)[0].auto_model.use_kernels
