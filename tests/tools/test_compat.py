import subprocess
import sys
import venv
from pathlib import Path

from apprentice.tools import compat


def test_a_virtual_environment_of_copies_names_the_real_interpreter(tmp_path):
    venv.create(tmp_path, symlinks=False)
    code = f"import runpy; print(runpy.run_path({compat.__file__!r})['interpreter']())"
    named = subprocess.check_output([tmp_path / "bin/python", "-c", code], text=True).strip()
    assert Path(named).is_relative_to(Path(sys.base_prefix).resolve())
    assert not Path(named).is_relative_to(tmp_path)
