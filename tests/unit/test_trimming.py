import json

from vramq.gpu_worker.worker import progress
from vramq.gpu_worker.worker.figures import Figures


def test_a_long_report_gives_up_its_space_and_keeps_its_figures_for_the_next_worker(tmp_path):
    path = tmp_path / "report"
    figures = Figures(str(path))
    with path.open("a", buffering=1) as file:
        file.write('{"first": 1}\n')
        for part in range(3):
            file.write(f'{{"step": {part}, "note": "{"x" * 90}"}}\n' * 20_000)
            figures.current()
            assert path.stat().st_blocks * 512 < 1 << 20
        file.write('{"note": "last"}\n')
    for reader in (figures, Figures(str(path))):
        assert json.loads(reader.current()) == {"first": 1, "step": 2, "note": "last"}


def test_a_long_progress_file_gives_up_its_space_and_keeps_its_last_claim(tmp_path):
    (path := tmp_path / "progress").write_text("0.100000 early\n" * 200_000 + "0.25 late\n")
    progress.trim(str(path))
    assert path.stat().st_blocks * 512 < 1 << 20
    assert progress.current(str(path), "/no/log").fraction == 0.25
