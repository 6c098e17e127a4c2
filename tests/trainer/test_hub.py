import json
import os
import subprocess
import sys

import pytest

DOWNLOAD = """
from trainer.hub import check_model, download_model
check_model("HuggingFaceTB/SmolLM2-135M-Instruct", None)
folder = download_model("HuggingFaceTB/SmolLM2-135M-Instruct", lambda event: print(event.model_dump_json()))
print((folder / "model.safetensors").stat().st_size)
"""


def download(cache, **extra):
    env = {**os.environ, "HF_HUB_CACHE": str(cache), **extra}
    return subprocess.run([sys.executable, "-c", DOWNLOAD], env=env, capture_output=True, text=True)


def test_a_download_reports_its_progress_and_then_works_offline(tmp_path):
    first = download(tmp_path)
    if "the hub did not answer" in first.stderr and not os.environ.get("CI"):
        pytest.skip("the Hugging Face hub cannot be reached")
    assert first.returncode == 0, first.stderr
    *progress, size = map(json.loads, first.stdout.splitlines())
    done = [event["done"] for event in progress]
    assert size > 250e6
    assert done == sorted(done)
    assert done[-1] == progress[-1]["total"] > size
    assert download(tmp_path, HF_HUB_OFFLINE="1").stdout == f"{size}\n"
