"""SmolVLM's vision tower and connector, as the `mmproj` file that llama.cpp's mtmd loads."""

from pathlib import Path

from gguf import MODEL_ARCH, GGMLQuantizationType, GGUFWriter, LlamaFileType, VisionProjectorType

from backends.convert import support
from backends.convert.families import is_vision_tensor, rename
from backends.convert.output import Progress, write_gguf
from backends.convert.precision import encode_all
from backends.convert.snapshot import Snapshot


def write_projector(snapshot: Snapshot, path: Path, progress: Progress) -> None:
    """Always f16: the tower is small beside its language model, and quantising it costs accuracy."""
    vision = snapshot.config.get("vision_config") or {}
    preprocessor = snapshot.settings("preprocessor_config.json")
    layers = snapshot.number(vision, "num_hidden_layers", default=12)
    tile_pixels = snapshot.number(vision, "image_size", default=224)

    header = GGUFWriter(None, "clip")
    header.add_type("mmproj")
    header.add_file_type(LlamaFileType.MOSTLY_F16)
    header.add_clip_has_vision_encoder(True)
    header.add_clip_projector_type(VisionProjectorType.IDEFICS3)
    header.add_vision_projection_dim(snapshot.number(support.text_config(snapshot.config), "hidden_size"))
    header.add_vision_block_count(layers)
    header.add_vision_image_size(tile_pixels)
    header.add_vision_patch_size(snapshot.number(vision, "patch_size", default=32))
    header.add_vision_embedding_length(snapshot.number(vision, "hidden_size", default=1152))
    header.add_vision_feed_forward_length(snapshot.number(vision, "intermediate_size", default=3072))
    header.add_vision_head_count(snapshot.number(vision, "num_attention_heads", default=16))
    header.add_vision_attention_layernorm_eps(float(vision.get("layer_norm_eps", 1e-6)))
    header.add_vision_use_gelu(True)
    header.add_vision_projector_scale_factor(snapshot.number(snapshot.config, "scale_factor", default=2))
    header.add_vision_image_mean([float(value) for value in preprocessor.get("image_mean", [0.5] * 3)])
    header.add_vision_image_std([float(value) for value in preprocessor.get("image_std", [0.5] * 3)])
    header.add_vision_preproc_image_size(int(preprocessor.get("size", {}).get("longest_edge", tile_pixels)))

    weights = {name: tensor for name, tensor in snapshot.tensors.items() if is_vision_tensor(name)}
    tensors = encode_all(rename(weights, MODEL_ARCH.MMPROJ, layers), GGMLQuantizationType.F16)
    write_gguf(path, header, tensors, progress)
