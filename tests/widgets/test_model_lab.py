import pytest

import layerops
import workbench
from models import tiny

pytestmark = pytest.mark.e2e
NORMS = "none +RMSNorm"


def test_the_widget_follows_its_controls_and_its_kernels_file(tmp_path):
    file = tmp_path / "mine.py"
    source = (
        "import layerops\ndef norm(x, weight, eps):\n    return layerops.rms_norm(x, weight, eps)"
    )
    file.write_text(source + " * 2")
    lab = workbench.ModelLab(
        tiny(), NORMS, swap={"rms_norm@0": f"{file}:norm"}, target="cpu", new_tokens=0
    )
    assert lab.wait().status == "failed" and all(plot.figure for plot in lab.plots)
    assert lab.open_lab().wait().status == "failed"
    file.write_text(source)
    assert lab.wait().passed
    lab.ops.value = "+nothing"
    assert lab.report is None and not any(plot.figure for plot in lab.plots)
    lab.run()
    with pytest.raises(workbench.UsageError, match="unknown op"):
        lab.wait()
    lab.close()


def test_the_widget_keeps_two_kernels_of_one_name_apart():
    swap = {"rms_norm@0": lambda *args: -layerops.rms_norm(*args)}
    swap["rms_norm@1"] = lambda *args: layerops.rms_norm(*args)
    lab = workbench.ModelLab(tiny(), NORMS, swap=swap, target="cpu", new_tokens=0)
    assert {layer.split(".")[2] for layer, _ in lab.wait().at_fault} == {"0"}
    lab.close()


def test_the_widget_follows_its_model_and_nothing_else():
    model = tiny(num_hidden_layers=1)
    lab = workbench.ModelLab(model, NORMS, target="cpu", new_tokens=0)
    first = lab.wait()
    assert first.passed and lab.wait() is first
    model.model.norm.weight.data *= 3
    assert lab.wait().noise != first.noise
    lab.close()
