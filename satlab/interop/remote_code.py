"""The model's own source files, renamed for a folder that Transformers loads without satlab."""

import re
from pathlib import Path

from satlab.errors import SatlabError
from satlab.files import write_text
from satlab.spec.model import ModelSpec, PluginSpec
from satlab.spec.plugins import read_source

ENTRY = "modeling_satlab"
OWN_IMPORT = re.compile(r"^(\s*from )(satlab\.[\w.]+)(?= import )", re.MULTILINE)


def write_sources(spec: ModelSpec, folder: Path) -> None:
    """Transformers follows only imports of the form `from .name import`, in a flat folder."""
    entry = read_source("satlab.interop.modeling")
    pending = {f"plugin_{plugin.name}": _plugin_source(plugin) for plugin in spec.plugins}
    for plugin in spec.plugins:
        entry += f"\nfrom .plugin_{plugin.name} import {plugin.class_name} as _{plugin.name}\n"
    pending[ENTRY] = entry
    written = set()
    while pending:
        name, text = pending.popitem()
        written.add(name)
        for _, module in OWN_IMPORT.findall(text):
            if _flat(module) not in written:
                pending[_flat(module)] = read_source(module)
        relative = OWN_IMPORT.sub(lambda found: f"{found[1]}.{_flat(found[2])}", text)
        write_text(folder / f"{name}.py", relative)
    # From a folder, Transformers 5.0 copies only the files that the entry itself imports.
    imports = "".join(f"from .{name} import __name__ as _\n" for name in sorted(written - {ENTRY}))
    path = folder / f"{ENTRY}.py"
    write_text(path, f"{path.read_text(encoding='utf-8')}\n{imports}")


def _flat(module: str) -> str:
    return module.replace(".", "_")


def _plugin_source(plugin: PluginSpec) -> str:
    text = read_source(plugin.source)
    if found := re.search(r"^\s*(import satlab|from satlab |from \.).*", text, re.MULTILINE):
        raise SatlabError(
            f"The plug-in {plugin.name} cannot be exported, because of `{found[0].strip()}`. It "
            "must be one file that imports satlab as `from satlab.model import ...`."
        )
    return text
