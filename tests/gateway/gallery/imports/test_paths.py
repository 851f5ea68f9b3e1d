"""Importing a weights file, a folder or a Modelfile."""

import asyncio

import pytest

from gateway.errors import YardError
from gateway.gallery.install import removal
from gateway.gallery.install.manifest import Records
from gateway.net.url_policy import CLIENT
from tests.support.tiny_models import write_tiny_projector

pytestmark = pytest.mark.usefixtures("unprobed")

MODELFILE = '''# A comment
FROM ./Tiny Model.gguf
PARAMETER temperature 0.5
parameter  NUM_CTX\t512  # tokens
PARAMETER stop "<|im_end|>"
PARAMETER stop 1.0
PARAMETER use_mmap false

SYSTEM """
You are "Mario".
# Not a comment, and FROM is not an instruction here: café
"""
TEMPLATE "{{ .System }}
{{ .Prompt }} "
LICENSE MIT
'''
CONFIG = {
    "name": "mario",
    "parameters": {"model": "mario.link.gguf", "temperature": 0.5},
    "context_size": 512,
    "stopwords": ["<|im_end|>", "1.0"],
    "mmap": False,
    "system_prompt": '\nYou are "Mario".\n# Not a comment, and FROM is not an instruction here: café\n',
    "template": {"ollama": "{{ .System }}\n{{ .Prompt }} "},
}


@pytest.mark.parametrize(
    ("filename", "encoding", "newline"),
    [
        ("mario/Modelfile", "utf-8", "\n"),
        ("mario/Modelfile.txt", "utf-8-sig", "\r\n"),
        ("x/Mario.modelfile", "utf-16", "\r\n"),
        ("x/Modelfile.mario", "cp1252", "\r"),
    ],
)
def test_modelfile(machine, yard, gguf, filename, encoding, newline):
    path = machine.write(filename, MODELFILE.replace("\n", newline).encode(encoding))
    path.with_name("Tiny Model.gguf").write_bytes(gguf)
    assert machine.take(path).weights.readlink() == path.with_name("Tiny Model.gguf")
    assert yard.config("mario") == CONFIG and not yard.said("warning")


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("SYSTEM hi", "no FROM line"),
        ("FROM w.gguf\nSYSTEM a\nsecond line", "line 3: 'second line' is not an instruction"),
        ('FROM w.gguf\n\nSYSTEM """open\n', "line 3: the quote is not closed"),
        ("FROM w.gguf\nPARAMETER temperature 0,7", "line 2: temperature: expected a number"),
        ("FROM w.gguf\nPARAMETER num_ctx 4.096", "line 2: num_ctx: expected a whole number"),
        ("FROM w.gguf\nPARAMETER num_ctx 4.000", "line 2: num_ctx: expected a whole number"),
        ("FROM w.gguf\nPARAMETER top_k", "line 2: PARAMETER top_k has no value"),
        ('FROM w.gguf\nTEMPLATE """\n{{ if }}"""', "Modelfile:3"),
        ("FROM w.gguf\nFROM w.gguf", "line 2: FROM: A second model"),
        ("FROM w.gguf\nADAPTER lora", "line 2: ADAPTER: .* is not a GGUF file"),
        ("FROM ./absent.gguf", "line 1: FROM: There is no file"),
        ("FROM llama3.2:3b", "pull ollama://llama3.2:3b"),
    ],
)
def test_wrong_modelfile(machine, yard, gguf, text, fault):
    machine.write("m/w.gguf", gguf)
    with pytest.raises(YardError, match=fault):
        machine.take(machine.write("m/Modelfile", text))
    assert yard.files() == []


def test_modelfile_from_ollamas_store_and_then_from_an_installed_model(machine, yard, gguf):
    machine.ollama.put("tiny:1b", model=gguf, system="Old", params={"top_k": 5, "stop": ["a"]})
    path = machine.write("mine/Modelfile", "FROM tiny:1b\nSYSTEM New\nPARAMETER stop b")
    model = machine.take(path.parent)
    assert (model.defaults[0].system_prompt, model.sampling.top_k, model.sampling.stop) == ("New", 5, ["b"])
    machine.take("tiny:1b")
    machine.take(path)
    assert yard.config("mine") == {
        "name": "mine",
        "base": "tiny:1b",
        "system_prompt": "New",
        "stopwords": ["b"],
    }
    assert yard.files() == ["mine.yaml", "tiny-1b.link.gguf", "tiny-1b.yaml"]


def test_copy_of_a_config_keeps_the_policy_of_its_uris(machine, yard, gguf):
    url = yard.host.put("/remote.gguf", gguf)
    yard.install({"name": "remote", "overrides": {"parameters": {"model": url}}}, CLIENT)
    model = machine.take(machine.write("long/Modelfile", "FROM remote\nPARAMETER num_ctx 256"))
    assert [each.uri for each in model.downloads] == [url]
    assert Records(yard.models).model("long").url_policies() == {url: CLIENT}


def test_file_and_folder(machine, yard, gguf):
    weights = machine.write("Eye-GGUF/Eye-Q8_0.gguf", gguf)
    projector = write_tiny_projector(weights.with_name("mmproj-F16.gguf"))
    assert "vision" not in machine.take(weights, name="blind").abilities
    assert "import the folder" in yard.said("warning")
    assert machine.take(weights.parent).files[1].readlink() == projector
    shown = machine.write("shown/Modelfile", f"FROM {weights}\nFROM {projector}\nTEMPLATE {{{{ .Prompt }}}}")
    assert "vision" in machine.take(shown).abilities
    machine.write("Eye-GGUF/Eye-F16.gguf", gguf)
    page = machine.write("page.gguf", "<html>")
    for path, fault in {weights.parent: "several models", projector: "only adds", page: "HTML page"}.items():
        with pytest.raises(YardError, match=fault):
            machine.take(path)


def test_an_import_leaves_the_files_of_a_renamed_model(machine, gguf):
    source = machine.write("one/old.gguf", gguf)
    machine.take(source)
    machine.take(machine.write("new.Modelfile", "FROM old"))
    asyncio.run(removal.delete("old", machine.yard.settings))
    with pytest.raises(YardError, match="The model 'new' uses"):
        machine.take(machine.write("two/old.gguf", gguf), force=True)
    assert machine.take(source).weights.resolve() == source
