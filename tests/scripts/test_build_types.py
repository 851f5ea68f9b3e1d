"""The machine's GPU tools are shell scripts here, since CI has no card."""

import dataclasses
import shutil

import pytest

from scripts import build_types, install, project, wheels

LLAMA = "llama-cpp-python==0.3.38"
DIFFUSION = "stable-diffusion-cpp-python==0.4.7"
RTX_3090 = "NVIDIA GeForce RTX 3090, 8.6"
VULKAN = "\tdeviceType         = PHYSICAL_DEVICE_TYPE_{}\n\tdeviceName         = {}"


@pytest.fixture
def tools(tmp_path, monkeypatch):
    """`tools(name=output)` puts programs on a PATH that has nothing else."""
    shell = shutil.which("sh")
    for variable in ("PATH", "CUDA_HOME", "ROCM_PATH"):
        monkeypatch.setenv(variable, str(tmp_path))
    metal = dataclasses.replace(build_types.GPUS["metal"], cards=list)
    monkeypatch.setitem(build_types.GPUS, "metal", metal)

    def add(status=0, **outputs):
        for name, output in outputs.items():
            (path := tmp_path / name).parent.mkdir(exist_ok=True)
            path.write_text(f"#!{shell}\necho '{output}'\nexit {status}\n")
            path.chmod(0o755)

    return add


@pytest.mark.parametrize(
    ("present", "build_type", "reason"),
    [
        ({}, "cpu", "found no GPU"),
        ({"nvcc": ""}, "cpu", "found the CUDA toolkit, but no card"),
        ({"nvidia-smi": RTX_3090, "glslc": ""}, "cpu", "install the CUDA toolkit to use it"),
        ({"nvidia-smi": RTX_3090, "nvcc": ""}, "cublas", "RTX 3090, 8.6 and the CUDA toolkit"),
        ({"nvidia-smi": RTX_3090, "bin/nvcc": ""}, "cublas", "RTX 3090"),
        ({"rocm_agent_enumerator": "gfx000", "hipcc": ""}, "cpu", "found ROCm, but no card"),
        ({"rocm_agent_enumerator": "gfx000\ngfx1100", "hipcc": "", "nvcc": ""}, "hipblas", "gfx1100"),
        ({"vulkaninfo": VULKAN.format("CPU", "llvmpipe"), "glslc": ""}, "cpu", "but no card"),
        ({"vulkaninfo": VULKAN.format("DISCRETE_GPU", "Arc A770"), "glslc": ""}, "vulkan", "Arc A770"),
    ],
)
def test_a_gpu_build_needs_both_a_card_and_its_toolkit(tools, present, build_type, reason):
    tools(**present)
    chosen, why = build_types.detect()
    assert chosen == build_type
    assert reason in why


def test_a_driver_error_is_not_a_card(tools):
    tools(nvcc="")
    tools(status=9, **{"nvidia-smi": "NVIDIA-SMI has failed"})
    assert build_types.detect()[0] == "cpu"


def test_a_cached_wheel_serves_only_the_cards_toolkit_and_flags_it_was_built_for(tools, monkeypatch):
    def folder():
        return wheels.cache_folder(LLAMA, "cublas", portable=False)

    tools(nvcc="12.8", **{"nvidia-smi": RTX_3090})
    folders = [folder()]
    assert folder() == folders[0]
    tools(**{"nvidia-smi": "NVIDIA GeForce RTX 5090, 12.0"})
    folders.append(folder())
    tools(nvcc="13.0")
    folders.append(folder())
    monkeypatch.setenv("CUDAARCHS", "90")
    folders += [folder(), wheels.cache_folder(LLAMA, "cublas", portable=True)]
    assert len(set(folders)) == 5


@pytest.fixture
def venv(tools, tmp_path, monkeypatch):
    """An environment on a machine with a card and its toolkit, and with an empty wheel cache."""
    tools(nvcc="12.8", **{"nvidia-smi": RTX_3090, "bin/pip": ""})
    monkeypatch.setattr(wheels, "CACHE", tmp_path / "cache")
    return project.Venv(tmp_path)


@pytest.fixture
def failing(monkeypatch):
    """The pairs of requirement and build type that do not compile."""
    pairs = set()

    def wheel(venv, requirement, build_type):
        if (requirement, build_type) in pairs:
            raise wheels.CompileError("nvcc: unsupported GNU version")
        return f"{build_type}.whl"

    monkeypatch.setattr(wheels, "wheel", wheel)
    return pairs


def test_only_a_gpu_build_that_nobody_asked_for_falls_back_to_the_cpu(venv, failing, capsys):
    failing.add((LLAMA, "cublas"))
    with pytest.raises(SystemExit, match="unsupported GNU version"):
        install.native_wheels(venv, [LLAMA], "cublas")
    assert install.native_wheels(venv, [LLAMA], "auto") == ["cpu.whl"]
    assert "`make install BUILD_TYPE=cublas` tries the GPU again" in capsys.readouterr().out


def test_a_failed_gpu_build_is_tried_again_on_request_or_with_another_toolkit(venv, failing, tools, capsys):
    failing.add((LLAMA, "cublas"))
    install.native_wheels(venv, [LLAMA], "auto")
    failing.clear()
    capsys.readouterr()
    assert install.native_wheels(venv, [LLAMA], "auto") == ["cpu.whl"]
    assert "The cublas build of llama-cpp-python failed" in capsys.readouterr().out
    assert install.native_wheels(venv, [LLAMA], "cublas") == ["cublas.whl"]
    tools(nvcc="13.0")
    assert install.native_wheels(venv, [LLAMA], "auto") == ["cublas.whl"]


def test_a_failure_that_stops_every_build_is_not_held_against_the_gpu(venv, failing):
    failing.update({(LLAMA, "cublas"), (LLAMA, "cpu")})
    with pytest.raises(SystemExit):
        install.native_wheels(venv, [LLAMA], "auto")
    failing.clear()
    assert install.native_wheels(venv, [LLAMA], "auto") == ["cublas.whl"]


def test_only_the_package_that_failed_falls_back(venv, failing):
    failing.add((DIFFUSION, "cublas"))
    assert install.native_wheels(venv, [LLAMA, DIFFUSION], "auto") == ["cublas.whl", "cpu.whl"]


@pytest.mark.parametrize(("older", "choice"), [("cpu", "auto"), ("vulkan", "vulkan")])
def test_the_default_of_an_older_install_is_not_a_choice(venv, older, choice):
    venv.record("build-type", older)
    assert install.remembered_choice(venv) == choice
    venv.record("build-choice", "cpu")
    assert install.remembered_choice(venv) == "cpu"
