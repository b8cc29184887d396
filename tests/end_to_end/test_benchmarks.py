import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_race_s_cycles_do_not_depend_on_its_number_of_turns(tmp_path):
    (case := tmp_path / "digits").mkdir()
    shutil.copy(ROOT / "models/digits.onnx", case / "model.onnx")
    shutil.copy(ROOT / "models/digits_inputs.npz", case / "inputs.npz")

    def cycles(turns):
        code = f"import race, pathlib; print(race.race(pathlib.Path({str(case)!r}), {turns}).peer.cycles)"
        command = [sys.executable, "-c", code]
        return int(subprocess.run(command, cwd=ROOT / "benchmarks", capture_output=True, check=True).stdout.split()[-1])

    assert cycles(1) == cycles(2) > 0
