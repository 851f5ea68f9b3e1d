"""Whether each model would load here: its config, its files, its backend and its size."""

from collections.abc import Iterator

from gateway import machine
from gateway.catalog import Catalog, Model
from gateway.doctor.finding import Finding
from gateway.doctor.probe import Probe, ProbeFailed, run_probe
from gateway.fleet.launch import preflight
from gateway.fleet.memory.fit import MemoryFitter
from gateway.settings import Settings
from gateway.units import format_bytes


def examine(settings: Settings, probe: Probe | None, memory: machine.Memory) -> Iterator[Finding]:
    """`probe` is None if llama.cpp does not start."""
    catalog = Catalog(settings, quiet=True)
    models, broken = catalog.models(), catalog.broken()
    if not models and not broken:
        cause = f"There is no model in {settings.models_path}"
        yield Finding.warning("models", cause, "Run `llamayard pull smollm2`, or set MODELS_PATH")
    for each in broken:
        yield Finding.error(f"model {each.name}", each.error.cause, each.error.remedy)
    for model in models:
        check = f"model {model.name}"
        if model.alias_of:
            yield Finding.ok(check, f"{'a preset' if model.preset else 'an alias'} of {model.alias_of}")
            for warning in model.preset_warnings:
                yield Finding.warning(check, warning, "Correct the key, or remove it")
            continue
        yield _loadability(check, model, settings, probe, memory)
        for warning in model.config_warnings:
            yield Finding.warning(check, warning, "Correct the key, or remove it")
        if not settings.ray_address:
            yield from _unsatisfiable_keys(check, model, probe)


def _loadability(
    check: str, model: Model, settings: Settings, probe: Probe | None, memory: machine.Memory
) -> Finding:
    targets = [settings.models_path / download.filename for download in model.downloads]
    if pending := [target.name for target in targets if not target.exists()]:
        cause = f"Not checked, as it has yet to download {', '.join(pending)}"
        return Finding.warning(check, cause, "Send it a request, then run this again")
    if problem := preflight.problem(model, local=not settings.ray_address):
        return Finding.error(check, problem.cause, problem.remedy)
    if settings.ray_address:
        return Finding.ok(check, f"{model.backend}; it runs on the cluster, whose nodes are not checked")
    if model.backend == "llama" and model.weights:
        if probe is None:
            return Finding.error(check, "It needs llama.cpp, which does not start", "Mend the build first")
        try:
            run_probe(settings.load_timeout_s, model.spec)
        except ProbeFailed as failure:
            return Finding.error(check, failure.cause, failure.remedy)
    if not model.files:
        return Finding.ok(check, f"{model.backend}; it names no file, and its backend was not started")
    return _fit(check, model, probe, memory)


def _fit(check: str, model: Model, probe: Probe | None, memory: machine.Memory) -> Finding:
    gpus = probe.gpus if probe and model.config.get("gpu_layers") != 0 else []
    total_bytes = memory.total_bytes + sum(gpu.total_bytes for gpu in gpus)
    free_bytes = memory.free_bytes + sum(gpu.free_bytes for gpu in gpus)
    fitter = MemoryFitter.of(model)
    room_bytes = sum(gpu.free_bytes for gpu in gpus) if gpus else free_bytes
    fitted = fitter.with_larger_context(fitter.minimal(free_bytes), room_bytes)
    need = f"needs about {format_bytes(fitted.estimate.total_bytes)}"
    if model.backend == "llama":
        need += f" with a context of {fitted.spec.llama.context_size}"
    smaller = f"Lower context_size or kv_pool in {model.path or 'a config for it'}, or use smaller weights"
    if fitted.estimate.total_bytes > total_bytes:
        return Finding.error(check, f"It {need}, and there is {format_bytes(total_bytes)} in all", smaller)
    if fitted.estimate.total_bytes > free_bytes:
        cause = f"It {need}, and {format_bytes(free_bytes)} is free now"
        return Finding.warning(check, cause, f"{smaller}; a server unloads its own idle models to make room")
    return Finding.ok(check, f"{model.backend}; {need}")


def _unsatisfiable_keys(check: str, model: Model, probe: Probe | None) -> Iterator[Finding]:
    """Keys that are valid, but ask for more than this machine has."""
    usable, source = machine.cpu_threads(), model.sources["threads"]
    if model.spec.threads > usable and source != "THREADS":
        cause = f"{source}: threads is {model.spec.threads}, but only {usable} can run at once"
        yield Finding.warning(check, cause, "Remove the key: threads that wait for each other are far slower")
    if model.backend != "llama" or probe is None or probe.gpus:
        return
    remedy = "Remove the key, or use a GPU build (`make install BUILD_TYPE=cublas`) with a working driver"
    if model.spec.llama.gpu_required:
        cause = f"{model.sources['gpu_required']}: gpu_required is set, and llama.cpp sees no GPU"
        yield Finding.error(check, cause, remedy)
    elif layers := model.spec.llama.gpu_layers:
        cause = f"{model.sources['gpu_layers']}: gpu_layers is {layers}, but llama.cpp sees no GPU"
        yield Finding.warning(check, f"{cause}, so it runs on the CPU", remedy)
