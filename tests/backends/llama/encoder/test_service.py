"""The encoder in this process, on tiny models."""

import threading

import numpy as np
import pytest

from backends.call import Call
from backends.convert.checkpoint import convert_checkpoint
from backends.errors import WorkerError
from backends.llama.encoder import Encoder
from backends.llama.encoder.runner import EncoderRunner
from backends.llama.native.model import Model
from backends.llama.native.vocabulary import LlamaVocabulary
from backends.protocol import worker_pb2 as pb
from tests.support.checkpoints import RANKERS, write_checkpoint
from tests.support.oracle import PAIR_TOKENS, PAIRS, recorded
from tests.support.server import wait_for
from tests.support.tiny_models import RECURRENT, write_tiny_model


@pytest.fixture
def start():
    started = []

    def run(path, options=None, threads=1, **settings):
        spec = pb.ModelSpec(
            name="tiny", weights=str(path), options=options, threads=threads, llama=pb.LlamaSpec(**settings)
        )
        model = Model(str(path), spec)
        started.append(Encoder(model, spec, LlamaVocabulary(model)))
        return started[-1]

    yield run
    for encoder in started:
        encoder.close()


@pytest.fixture
def converted(tmp_path):
    def run(name):
        folder, path = write_checkpoint(tmp_path / name, name), tmp_path / f"{name}.gguf"
        convert_checkpoint(folder, path, "f32", None, lambda *_: None)
        return path

    return run


@pytest.fixture
def gate(monkeypatch):
    """Holds every step until it is set."""
    opened, compute = threading.Event(), EncoderRunner.compute
    monkeypatch.setattr(EncoderRunner, "compute", lambda *given: opened.wait(60) and compute(*given))
    return opened


def send(encoder, **job):
    call = Call(pb.Request(**job))
    encoder.submit(call)
    return call


def embed(encoder, *texts):
    return send(encoder, embed=pb.Embed(inputs=[pb.Input(text=text) for text in texts], normalize=True))


def events(call):
    wait_for(lambda: call.ended)
    return call.take()


def vectors(call):
    return np.array([np.frombuffer(v, "<f4") for event in events(call) for v in event.vectors.vectors])


def test_requests_share_steps_and_each_gets_its_own_vectors(start, converted, gate):
    encoder = start(converted("bert"))
    texts = [f"the theme {n}" for n in range(20)]
    calls = [embed(encoder, text) for text in texts]
    wait_for(lambda: len(encoder._jobs) == len(calls))
    gate.set()
    together = [vectors(call) for call in calls]
    assert encoder.status().counters["encoder_steps"] <= 2
    np.testing.assert_allclose(together, [vectors(embed(encoder, text)) for text in texts], atol=2e-3)


@pytest.mark.parametrize("threads", [2, 3])
def test_two_lanes_keep_the_order_of_the_inputs(threads, start, converted):
    path, texts = converted("bert"), [f"{n} " + "the end " * (n % 7) for n in range(60)]
    one, two = start(path), start(path, threads=threads, batch=32)
    calls = [embed(two, *texts), embed(two, *texts[::-1])]
    expected = vectors(embed(one, *texts))
    np.testing.assert_allclose([vectors(call) for call in calls], [expected, expected[::-1]], atol=2e-3)


def test_requests_that_come_alone_all_run_on_the_first_lane(start, converted, monkeypatch):
    encoder, compute, runners = start(converted("bert"), threads=2), EncoderRunner.compute, set()
    monkeypatch.setattr(EncoderRunner, "compute", lambda *given: runners.add(given[0]) or compute(*given))
    for _ in range(6):
        assert len(vectors(embed(encoder, "the end"))) == 1
        wait_for(lambda: not encoder.status().busy)
    assert [runner.context for runner in runners] == [encoder.context]


def test_a_cancelled_request_gives_up_its_other_inputs(start, converted, gate):
    encoder = start(converted("bert"), batch=16)
    large = embed(encoder, *["the end"] * 500)
    wait_for(lambda: large.phase == "prefill")
    large.cancel()
    gate.set()
    assert len(vectors(embed(encoder, "the"))) == 1
    wait_for(lambda: not encoder.status().busy)
    assert encoder.status().counters["encoder_inputs"] < 10


@pytest.mark.parametrize("architecture", ["llama", RECURRENT])
@pytest.mark.parametrize("pooling", ["mean", "cls", "last"])
def test_a_causal_model_gives_the_same_vector_in_slices(architecture, pooling, start, tmp_path):
    path = write_tiny_model(tmp_path / "tiny.gguf", architecture)
    texts = ["red apple, blue apple " * 9, "Hi", "the red user", "blue"]
    whole, sliced = (start(path, {"pooling": pooling}, context_size=256, batch=n) for n in (256, 16))
    assert sliced.context.shape.tokens == 16
    np.testing.assert_allclose(vectors(embed(sliced, *texts)), vectors(embed(whole, *texts)), atol=2e-3)


@pytest.mark.parametrize(("context_size", "batch"), [(130, 1), (100, 7), (30, 100), (129, 513)])
@pytest.mark.parametrize("causal", [False, True])
def test_an_input_that_fills_the_context_is_read_at_any_batch(context_size, batch, causal, start, converted):
    encoder = start(converted("qwen3" if causal else "bert"), context_size=context_size, batch=batch)
    job = pb.Embed(inputs=[pb.Input(text="the end " * 200), pb.Input(text="the")], truncate=True)
    assert vectors(send(encoder, embed=job)).shape == (2, 64)


def test_a_long_step_shows_progress_from_within(start, converted):
    path = converted("bert")
    plain, watched = (start(path, batch=batch) for batch in (128, 2048))
    np.testing.assert_allclose(
        vectors(embed(watched, "the end")), vectors(embed(plain, "the end")), atol=1e-5
    )
    assert watched.status().steps > plain.status().steps == 1


def test_weights_that_name_no_pooling_get_a_warning(start, tmp_path):
    (warning,) = start(write_tiny_model(tmp_path / "tiny.gguf"), context_size=64).warnings
    assert "pooling:last" in warning


@pytest.mark.parametrize("name", RANKERS)
def test_scores_match_the_cross_encoder_even_when_cut(name, start, converted):
    encoder = start(converted(name), reranking=True, context_size=PAIR_TOKENS)
    calls = [send(encoder, rerank=pb.Rerank(query=q, documents=[d], truncate=True)) for q, d in PAIRS]
    scores = [score for call in calls for event in events(call) for score in event.scores.scores]
    np.testing.assert_allclose(scores, recorded()[name], atol=2e-3)


def test_a_model_without_a_ranking_head_cannot_rerank(start, converted):
    path = converted("bert")
    with pytest.raises(WorkerError, match="has no ranking head"):
        start(path, reranking=True)
    (event,) = events(send(start(path), rerank=pb.Rerank(query="a", documents=["b"])))
    assert event.error.code == "unsupported_operation"
