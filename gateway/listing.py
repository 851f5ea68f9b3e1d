"""The models of a catalog as plain data, for /admin/models and `llamayard ls`."""

from typing import Any

from gateway.catalog import Catalog, Model


def list_models(catalog: Catalog) -> list[dict[str, Any]]:
    """A row for each model; one whose config is broken has an `error`."""
    rows = [_row(model) for model in catalog.models()]
    empty: dict[str, Any] = {"backend": None, "abilities": [], "size_bytes": 0, "warnings": []}
    empty |= {"served_by": None, "preset": None}
    for broken in catalog.broken():
        rows.append({"name": broken.name, "path": str(broken.path), **empty, "error": str(broken.error)})
    return sorted(rows, key=lambda row: row["name"])


def public_row(model: Model) -> dict[str, Any]:
    """For a key that does not manage the server. Warnings quote paths and configs."""
    return _row(model) | {"path": None, "warnings": []}


def _row(model: Model) -> dict[str, Any]:
    return {
        "name": model.name,
        "path": str(model.path or model.weights),
        "backend": model.backend,
        "abilities": sorted(model.abilities),
        "size_bytes": sum(file.stat().st_size for file in model.files if file.is_file()),
        "warnings": [*model.preset_warnings, *model.warnings],
        "served_by": model.alias_of or None,
        "preset": model.preset.name if model.preset else None,
        "error": None,
    }
