"""A picture whose tokens all see each other is computed in one step."""

import io

import pytest
from PIL import Image

from backends.errors import WorkerError
from backends.llama.vision.projector import Projector
from backends.protocol import worker_pb2 as pb
from tests.support.direct import Pending
from tests.support.tiny_models import write_tiny_projector


@pytest.fixture
def show(load, tmp_path, monkeypatch):
    """Loads a model and shows it a picture. Returns the sizes of the computed tiles, and the warnings."""
    mmproj, compute, tiles = str(write_tiny_projector(tmp_path / "mmproj.gguf")), Projector.compute, []

    def record(projector, tile, *arguments):
        tiles.append(tile.cells)
        compute(projector, tile, *arguments)

    monkeypatch.setattr(Projector, "compute", record)

    def run(size=(400, 400), **settings):
        model, file = load(mmproj=mmproj, context_size=2048, **settings), io.BytesIO()
        Image.new("RGB", size, "red").save(file, "PNG")
        message = {"role": "user", "parts": [{"image": file.getvalue()}, {"text": "What?"}]}
        pending = Pending(
            pb.Request(generate={"chat": {"messages": [message]}, "sampling": {"max_tokens": 1}})
        )
        model.backend.submit(pending.call)
        pending.result()
        return tiles, [warning for warning in model.loaded.warnings if "n_ubatch" in warning]

    return run


@pytest.mark.parametrize(
    ("settings", "side", "warned"),
    [
        ({}, 22, None),
        ({"options": {"image_max_tokens": "100"}}, 10, None),
        ({"options": {"image_max_tokens": "1000"}}, 22, "image_max_tokens is 1000"),
        ({"options": {"image_min_tokens": "600"}}, 22, "image_min_tokens is 600"),
        ({"options": {"n_ubatch": "1120"}, "batch": 1120}, 33, None),
    ],
)
def test_a_picture_is_scaled_to_one_step(show, settings, side, warned):
    tiles, warnings = show(**settings)
    assert tiles == [side * side]
    assert [warning.partition(",")[0] for warning in warnings] == ([warned] if warned else [])


def test_a_small_picture_is_not_scaled_up_past_one_step(show):
    assert show((60, 60), options={"image_min_tokens": "600"})[0] == [256]


def test_a_picture_that_cannot_be_scaled_to_one_step_is_refused(show):
    with pytest.raises(WorkerError, match="must be computed at once"):
        show((60, 60), options={"image_min_tokens": "512", "image_max_tokens": "512"})
