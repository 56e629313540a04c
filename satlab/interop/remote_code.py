"""The model's own source files, renamed for a folder that Transformers loads without satlab."""

import re
from pathlib import Path

from satlab.errors import SatlabError
from satlab.files import write_text
from satlab.spec.model import ModelSpec, PluginCode, PluginSpec
from satlab.spec.modules import find_module
from satlab.spec.plugin_code import read_file

ENTRY, TABLE = "modeling_satlab", "satlab_spec_built_in"
OWN_IMPORT = re.compile(r"^(\s*from )(satlab\.[\w.]+)(?= import )", re.MULTILINE)
OWN_TARGET = re.compile(r'(target = ")(satlab\.model\.[\w.]+)(?=:)')  # of a built-in part
# A plug-in travels as text, so that it is imported as in training: seeded, and with its own modules
# under their names, for which a flat folder has no room.
BUNDLE = '''"""The plug-in {name}, with the modules that it imports."""

import sys

from satlab.spec.model import PluginCode, SourceFile
from satlab.spec.plugins import import_code
{own_imports}
MODULES = {{
{modules}
}}
{class_name} = import_code(PluginCode({entry!r}, None, MODULES, ())).{class_name}
'''


def write_sources(spec: ModelSpec, folder: Path) -> None:
    """Transformers follows only imports of the form `from .name import`, in a flat folder."""
    entry = _source_of("satlab.interop.modeling")
    pending = {f"plugin_{plugin.name}": _plugin_source(plugin) for plugin in spec.plugins}
    for plugin in spec.plugins:
        entry += f"\nfrom .plugin_{plugin.name} import {plugin.class_name} as _{plugin.name}\n"
    pending[ENTRY] = entry
    written = set()
    while pending:
        name, text = pending.popitem()
        written.add(name)
        for mention in (OWN_IMPORT, OWN_TARGET) if name == TABLE else (OWN_IMPORT,):
            for _, module in mention.findall(text):
                if _flat(module) not in written:
                    pending[_flat(module)] = _source_of(module)
            text = mention.sub(lambda found: f"{found[1]}.{_flat(found[2])}", text)
        write_text(folder / f"{name}.py", text)
    # From a folder, Transformers 5.0 copies only the files that the entry itself imports.
    imports = "".join(f"from .{name} import __name__ as _\n" for name in sorted(written - {ENTRY}))
    path = folder / f"{ENTRY}.py"
    write_text(path, f"{path.read_text(encoding='utf-8')}\n{imports}")


def _flat(module: str) -> str:
    return module.replace(".", "_")


def _source_of(module: str) -> str:
    return read_file(Path(str(dict(find_module(module))[module].origin))).text


def _plugin_source(plugin: PluginSpec) -> str:
    assert plugin.code
    texts = [file.text for file in plugin.code.modules.values()] or [_source_of(plugin.source)]
    # A library's file is exported alone, so it cannot reach the rest of its package.
    refused = "import satlab|from satlab " + ("" if plugin.code.modules else r"|from \.")
    for text in texts:
        if found := re.search(rf"^\s*({refused}).*", text, re.MULTILINE):
            raise SatlabError(
                f"The plug-in {plugin.name} cannot be exported, because of `{found[0].strip()}`. "
                "Name each module in full, as in `from satlab.model import ...`."
            )
    return _bundle(plugin, plugin.code) if plugin.code.modules else texts[0]


def _bundle(plugin: PluginSpec, code: PluginCode) -> str:
    modules, own_imports = [], {}
    for name, file in sorted(code.modules.items()):
        for _, module in OWN_IMPORT.findall(file.text):
            own_imports[module] = (
                f"from {module} import __name__ as name\n"
                f'sys.modules["exported_{_flat(module)}"] = sys.modules[name]\n'
            )
        text = OWN_IMPORT.sub(lambda found: f"{found[1]}exported_{_flat(found[2])}", file.text)
        lines = "".join(f"\n        {line!r}" for line in text.splitlines(keepends=True) or [""])
        path = f"<export>/{name.replace('.', '/')}{'/__init__' if file.is_package else ''}.py"
        modules.append(f"    {name!r}: SourceFile(\n        {path!r},{lines},\n    ),")
    return BUNDLE.format(
        name=plugin.name,
        class_name=plugin.class_name,
        entry=code.entry,
        own_imports="".join(own_imports.values()),
        modules="\n".join(modules),
    )
