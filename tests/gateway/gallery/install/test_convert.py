import asyncio
from itertools import groupby

from gateway.gallery.install.convert import run_converter
from tests.support.tiny_ggjt import write_twins


def test_the_converter_reports_the_phases_of_an_install(tmp_path):
    _, old = write_twins(tmp_path)
    phases = []
    converting = run_converter(
        old, tmp_path / "new.gguf", quantize="q4_k_m", on_progress=lambda phase, _: phases.append(phase)
    )
    asyncio.run(converting)
    assert [phase for phase, _ in groupby(phases)] == ["converting", "quantizing"]
