"""Record the installed code as a release: `python -m tests.compatibility.snapshot NAME`."""

import shutil
import tempfile
from pathlib import Path

import click

from tests.compatibility import stored, surface


@click.command()
@click.argument("name")
def main(name):
    """Write the public surface and a sample of each stored format to releases/NAME."""
    target = Path(__file__).with_name("releases") / name
    if target.exists():
        raise click.ClickException(f"{target} exists. A release is recorded once; choose another name.")
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary).resolve()
        (draft := scratch / "release").mkdir()
        (draft / "surface.txt").write_text("\n".join(surface.describe(scratch / "surface")) + "\n")
        stored.write(draft / "stored", scratch)
        shutil.copytree(draft, target, symlinks=True)
    click.echo(f"Wrote {target}.")


if __name__ == "__main__":
    main()
