"""Serves Draw jobs, one picture at a time."""

import io
import math
import os
import random
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from backends.base import Progress, SerialBackend
from backends.call import Call
from backends.diffusion import native
from backends.errors import WorkerError
from backends.media.loading import describe_load
from backends.media.options import DEFAULT_STEPS, DIFFUSION_FILES, DIFFUSION_FLAGS, Options, config_of
from backends.protocol import worker_pb2 as pb

# Decoding a larger picture in one piece takes many gigabytes.
UNTILED_PIXELS = 768 * 768

# `(word:1.2)` weights a word. The library aborts on a weight that is no number, as in `(wait:...)`.
_FALSE_WEIGHT = re.compile(r":(?![+-]?(?:\d{1,3}(?:\.\d{0,8})?|\.\d{1,8})\))(?=[+-]?[.\d]+\))", re.ASCII)


class DiffusionBackend(SerialBackend):
    def load(self, spec: pb.ModelSpec, progress: Progress) -> pb.Loaded:
        options = Options(spec)
        self._defaults = _draw_defaults(spec, options)
        self._tiling = options.flag("vae_tiling")
        try:
            self._pipeline = native.Pipeline(_load_params(spec, options), progress)
        except native.Failure as failure:
            raise WorkerError(
                "model_load_failed",
                f"stable-diffusion.cpp cannot load {spec.weights}: {failure}",
                "Use a whole checkpoint; for one that comes in parts, set the options diffusion_model, "
                f"vae_path and the text encoders' paths in {config_of(spec)}",
            ) from None
        why_cpu = "this build of stable-diffusion.cpp found no GPU that it can use"
        return describe_load(spec, "image", self._pipeline.devices, why_cpu, self._pipeline.warnings)

    def run(self, call: Call) -> Iterator[pb.Event]:
        started, job = time.monotonic(), call.request.draw
        params = self._params(job)
        yield pb.Event(accepted=pb.Accepted(ignored=self._ignored(job)))

        def cancelled() -> bool:
            self.beat()
            return call.cancelled

        call.phase = "drawing"
        for _ in range(job.n or 1):
            try:
                image = self._pipeline.draw(params, cancelled, self.beat)
            except native.Failure as failure:
                if call.cancelled:
                    return
                cause = f"stable-diffusion.cpp could not draw {job.width}x{job.height}: {failure}"
                raise WorkerError(
                    "internal_error", cause, "If memory ran out, ask for a smaller size"
                ) from None
            # The library rounds a size up to the model's own multiple.
            left, top = (image.width - job.width) // 2, (image.height - job.height) // 2
            png = io.BytesIO()
            image.crop((left, top, left + job.width, top + job.height)).save(png, "PNG")
            yield pb.Event(image=png.getvalue())
            params.seed += 1
        yield pb.Event(finished=pb.Finished(decode_ms=(time.monotonic() - started) * 1000))

    def _params(self, job: pb.Draw) -> Any:
        params = type(self._defaults).from_buffer_copy(self._defaults)
        params.prompt, params.negative_prompt = safe_prompt(job.prompt), safe_prompt(job.negative_prompt)
        params.width, params.height = job.width, job.height
        seed = job.seed if job.HasField("seed") else params.seed
        params.seed = seed if seed >= 0 else random.getrandbits(31)
        params.sample_params.sample_steps = job.steps or params.sample_params.sample_steps
        large = job.width * job.height > UNTILED_PIXELS
        params.vae_tiling_params.enabled = large if self._tiling is None else self._tiling
        return params

    def _ignored(self, job: pb.Draw) -> list[str]:
        # At a scale of 1 there is no second pass for the negative prompt to steer.
        unguided = math.isclose(self._defaults.sample_params.guidance.txt_cfg, 1)
        return ["negative_prompt"] if job.negative_prompt and unguided else []


def safe_prompt(text: str) -> bytes:
    return _FALSE_WEIGHT.sub(": ", text.replace("\0", " ")).encode()


def _load_params(spec: pb.ModelSpec, options: Options) -> Any:
    params = native.load_params()
    params.n_threads = spec.threads or 1
    role = "diffusion_model_path" if options.flag("diffusion_model") else "model_path"
    setattr(params, role, os.fsencode(Path(spec.weights)))
    for name in DIFFUSION_FILES:
        if path := options.file(name):
            setattr(params, name, os.fsencode(path))
    for name in DIFFUSION_FLAGS:
        if (flag := options.flag(name)) is not None:
            setattr(params, name, flag)
    return params


def _draw_defaults(spec: pb.ModelSpec, options: Options) -> Any:
    params = native.draw_params()
    sample = params.sample_params
    sample.sample_steps = spec.media.steps or DEFAULT_STEPS
    params.seed = spec.sampling.seed if spec.sampling.HasField("seed") else -1
    settings = (
        (sample, "sample_method", options.choice("sampler", native.SAMPLERS)),
        (sample, "scheduler", options.choice("scheduler", native.SCHEDULERS)),
        (sample, "flow_shift", options.number("flow_shift", 0, 100)),
        (sample.guidance, "distilled_guidance", options.number("guidance", 0, 100)),
        (sample.guidance, "txt_cfg", spec.media.cfg_scale or None),
        (params, "clip_skip", options.integer("clip_skip", 1, 12)),
    )
    for owner, field, value in settings:
        if value is not None:
            setattr(owner, field, value)
    return params
