import asyncio
import json

from gateway.catalog import Catalog
from gateway.gallery import Gallery
from gateway.gallery.install.manifest import digest

# The digest that the release e914d02 stored for MODELS=smollm2, when the built-in index had another path.
REQUEST_DIGEST = "bff7a7178bbd6ffe862d99de52568a9f246c59a6857e3154143464f689d74b3b"


def test_a_built_in_model_that_an_earlier_release_preloaded_is_not_installed_again(yard, host, gguf):
    config = "name: smollm2\nparameters:\n  model: smollm2.gguf\n"
    (yard.models / "smollm2.yaml").write_text(config)
    (yard.models / "smollm2.gguf").write_bytes(gguf)
    record = {
        "version": 1,
        "name": "smollm2",
        "requests": [REQUEST_DIGEST],
        "files": ["smollm2.gguf"],
        "texts": {"smollm2.yaml": digest(config)},
        "reaches": {},
    }
    (records := yard.models / ".llamayard/models").mkdir(parents=True)
    (records / f"{digest('smollm2')[:32]}.json").write_text(json.dumps(record))
    yard.set(models=("smollm2",))
    gallery = Gallery(yard.settings, Catalog(yard.settings))
    asyncio.run(gallery.preload())
    assert (gallery.failures, host.requests) == ([], [])
