"""What a first script gets wrong is named at once."""

import subprocess
import sys

import pytest
from torch import nn

from tests.pipeline.ranks import on_pipeline


def test_a_loss_class_is_not_taken_for_a_function():
    model = nn.Sequential(nn.Linear(2, 2))
    with pytest.raises(TypeError, match=r"pass an instance, as in MSELoss\(\)"):
        on_pipeline(model, 1, repr, loss_fn=nn.MSELoss)


def test_a_missing_extra_is_named():
    source = "import sys; sys.modules['torch'] = None; import stagewire.pipeline"
    run = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert "pip install 'stagewire[torch]'" in run.stderr
