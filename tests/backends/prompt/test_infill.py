import pytest

from backends.errors import WorkerError
from backends.protocol import worker_pb2 as pb
from tests.backends.prompt.support import prompter, vocabulary


def gap(prefix, suffix, chunks=(), **sampling):
    repository = pb.Repository(chunks=[pb.FileChunk(filename=name, text=text) for name, text in chunks])
    completion = pb.Completion(prompt=pb.Input(text=prefix), suffix=suffix, repository=repository)
    return pb.Generate(completion=completion, trim=True, sampling=pb.Sampling(**sampling))


def test_chunks_of_a_model_without_a_file_separator_are_set_apart_by_text():
    model = prompter("refact")
    text = model.text(model.prepare(gap("a", "", [("x.py", "one")]), 100))
    assert text.endswith("\n\n--- snippet ---\n\none<fim_prefix>a<fim_suffix><fim_middle>")


def test_text_that_spells_a_marker_stays_text():
    marker = "<fim_middle>"
    prompt = prompter("starcoder").prepare(gap(marker, marker, [(marker, marker)]), 200)
    assert prompt.items.count(vocabulary("starcoder").roles["fim_mid"]) == 1


@pytest.mark.parametrize("lines", [1, 20, 500])
def test_trimming_leaves_room_for_the_reply_and_keeps_what_the_warm_up_cached(lines):
    model = prompter("starcoder")
    chunks = [(f"{number}.py", f"chunk {number}\n" * 8) for number in range(20)]
    warm_up = model.prepare(gap("", "", chunks, max_tokens=0), 256)
    prompt = model.prepare(gap("x = 1\n" * lines + "near", "after\n" * lines, chunks, max_tokens=32), 256)
    text = model.text(prompt)
    assert len(prompt.items) <= 256 - 32
    assert prompt.trimmed_tokens > 0
    assert "chunk 19" in text
    assert "chunk 0" not in text
    assert "near<fim_suffix>after" in text
    assert prompt.items[: len(warm_up.items) - 2] == warm_up.items[:-2]


def test_empty_suffix_is_a_gap_only_for_a_model_that_can_fill_it():
    job = pb.Generate(completion=pb.Completion(prompt=pb.Input(text="a"), suffix=""))
    coder, plain = prompter("starcoder"), prompter("llama-spm")
    assert coder.text(coder.prepare(job, 100)) == "<fim_prefix>a<fim_suffix><fim_middle>"
    assert plain.text(plain.prepare(job, 100)) == "<s> a"
    with pytest.raises(WorkerError, match="no fill-in-the-middle tokens"):
        plain.prepare(gap("a", ""), 100)


@pytest.mark.parametrize(
    ("sampling", "is_used"),
    [({"top_k": 40}, True), ({"top_k": 0}, False), ({"top_k": 40, "ignore_eos": True}, False)],
)
def test_infill_sampler_needs_few_candidates_and_leave_to_end(sampling, is_used):
    prompt = prompter("starcoder").prepare(gap("a", "b", infill=True, **sampling), 100)
    assert (prompt.sampling.infill, "samplers" not in prompt.ignored) == (is_used, is_used)
