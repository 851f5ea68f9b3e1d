import pytest
import yaml

from tests.support import weights
from tests.support.server import Server


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    """Has `whisper-tiny`, `piper-ljspeech`, and `steady`: that voice without its randomness."""
    folder = tmp_path_factory.mktemp("audio")
    (folder / "tmp").mkdir()
    server = Server(folder, UPLOAD_LIMIT=200, TMPDIR=folder / "tmp")
    weights.install(server, "whisper-tiny")
    weights.install(server, "piper-ljspeech")
    voice = yaml.safe_load((server.models / "piper-ljspeech.yaml").read_text())["parameters"]
    server.add_model("steady", backend="piper", parameters=voice, options=["noise_scale:0", "noise_w:0"])
    yield server.start()
    server.stop()
