import importlib.util
import sys

from ncf_jax.cli import own_code


def test_a_named_module_lets_no_file_beside_it_replace_a_library(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.delitem(sys.modules, "uvicorn", raising=False)
    (tmp_path / "own_losses.py").write_text("hinge = max")
    (tmp_path / "uvicorn.py").touch()
    assert own_code.import_named("train", {"loss": "own_losses:hinge"}) == {"loss": max}
    assert importlib.util.find_spec("uvicorn").origin != str(tmp_path / "uvicorn.py")
