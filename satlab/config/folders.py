"""Where a user's config has the name of one of satlab's, Hydra would take satlab's in silence."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from satlab.errors import SatlabError
from satlab.files import bundled

# The first release had these. A user may have taken any other name before satlab did.
RESERVED = {
    "arch": "aether latin resformer san san_ffn satformer vanilla",
    "data": "files fineweb_edu hf mix stdlib tokens",
    "logger": "none wandb",
    "match": "depth flops params",
    "optim": "adamw muon",
    "pairs": "files generated hf iwslt2017 none",
    "schedule": "cosine wsd",
    "size": "tiny 24m 130m 340m 760m 1.3b",
    "tokenizer": "bpe bytes cl100k gpt2 hf o200k",
    "trainer": "auto ddp fsdp",
}


def replaced_configs(folder: Path) -> list[Path]:
    """Those of satlab's configs that give way to a file in the user's `folder`."""
    if not folder.is_dir():
        raise SatlabError(f"There is no folder {folder}. --config-dir takes one that holds arch/.")
    replaced = []
    for path in sorted(folder.glob("*/*.yaml")):
        if (bundled("conf") / path.relative_to(folder)).exists():
            group, name = path.parent.name, path.stem
            if name in RESERVED.get(group, "").split():
                raise SatlabError(f"{path} has the name of one of satlab's own configs. Rename it.")
            replaced.append(path.relative_to(folder))
    return replaced


@contextmanager
def own_configs(without: list[Path]) -> Iterator[Path]:
    if not without:
        yield bundled("conf")
        return
    with tempfile.TemporaryDirectory(prefix="satlab-conf-") as copy:
        for path in bundled("conf").rglob("*.yaml"):
            if (name := path.relative_to(bundled("conf"))) not in without:
                (copy / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, copy / name)
        yield Path(copy)
