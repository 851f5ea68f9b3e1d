"""Models as Ollama keeps them on disk, and as its registry serves them."""

import json

from tests.support.file_host import sha256

LIST = "application/vnd.ollama.manifest.list.v2+json"
CHATML = """{{ if .System }}<|im_start|>system
{{ .System }}<|im_end|>
{{ end }}{{ if .Prompt }}<|im_start|>user
{{ .Prompt }}<|im_end|>
{{ end }}<|im_start|>assistant
{{ .Response }}<|im_end|>
"""


def _bytes(content):
    if isinstance(content, bytes):
        return content
    return (content if isinstance(content, str) else json.dumps(content)).encode()


class Layers:
    """`blobs` has the content of every manifest's layers, by digest."""

    def __init__(self):
        self.blobs = {}

    def add(self, content, media_type):
        data = _bytes(content)
        self.blobs[digest := f"sha256:{sha256(data)}"] = data
        return {"mediaType": media_type, "digest": digest, "size": len(data)}

    def manifest(self, config=None, **layers):
        """Each keyword is the end of a media type, with the layer's content or a tuple of several."""
        listed = [
            self.add(each, f"application/vnd.ollama.image.{kind}")
            for kind, content in layers.items()
            for each in (content if isinstance(content, tuple) else [content])
        ]
        described = self.add(config or {}, "application/vnd.docker.container.image.v1+json")
        return {"schemaVersion": 2, "config": described, "layers": listed}

    def manifest_list(self, **by_runner):
        builds = [
            self.add(each, "application/vnd.docker.distribution.manifest.v2+json")
            | {"runner": runner, "format": "safetensors" if runner == "mlx" else "gguf"}
            for runner, each in by_runner.items()
        ]
        return {"schemaVersion": 2, "mediaType": LIST, "manifests": builds}


class OllamaStore(Layers):
    def __init__(self, root):
        super().__init__()
        self.root = root

    def save(self, place, manifest):
        (path := self.root / place).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(_bytes(manifest))
        (self.root / "blobs").mkdir(exist_ok=True)
        while self.blobs:
            self.blob(data := self.blobs.popitem()[1]).write_bytes(data)

    def put(self, name, **layers):
        model, _, tag = name.partition(":")
        place = ["registry.ollama.ai", "library"][: 2 - model.count("/")]
        self.save("/".join(["manifests", *place, model, tag or "latest"]), self.manifest(**layers))

    def blob(self, data):
        return self.root / "blobs" / f"sha256-{sha256(data)}"


def publish(host, layers, repository, tag, manifest):
    """Serve a manifest from a FileHost. Like the real registry, it redirects each blob."""
    host.put(f"/v2/{repository}/manifests/{tag}", _bytes(manifest))
    for digest, data in layers.blobs.items():
        host.redirects[f"/v2/{repository}/blobs/{digest}"] = host.put(f"/cdn/{digest}", data)
    return f"ollama://{host.address}/{repository}:{tag}"
