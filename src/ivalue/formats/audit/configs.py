"""Find the code that a JSON configuration makes a library fetch, import or unpickle.

The weights beside it may be plain safetensors, and the code in a repository that was never read.
"""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from ivalue import limits
from ivalue.errors import brief, format_path
from ivalue.formats.audit.danger import danger_of
from ivalue.formats.audit.findings import AuditLog
from ivalue.formats.file_kinds import HEAD_BYTES
from ivalue.formats.reading import Reading, UnreadFormatError
from ivalue.storage.source import Source

_CONFIG_NAME = re.compile(r"(config[^/]*|model_index|modules)\.json$")
"""The libraries open these by name, so JSON under another name can make them run nothing."""
_KERNEL_KEY = re.compile(r"_?(attn|experts)_implementation(_internal)?")
_CLASS_KEYS = (
    "activation_fn",
    "activation_function",
    "sbert_ce_default_activation_function",
    "tokenizer_class",
)
_DIFFUSERS_PIPELINES = """
    ace_step alt_diffusion audio_diffusion audioldm2 blip_diffusion deepfloyd_if flux ideogram4
    kandinsky kolors latent_diffusion ltx ltx2 marigold paint_by_example shap_e
    spectrogram_diffusion stable_audio stable_diffusion stable_diffusion_safe unclip unidiffuser
    versatile_diffusion vq_diffusion wuerstchen
"""
"""The modules of diffusers that an index names as if they were libraries."""
_STOCK_PACKAGES = tuple(
    f"{package}."
    for package in (
        *("diffusers", "sentence_transformers", "transformers", "torch.nn"),
        *_DIFFUSERS_PIPELINES.split(),
    )
)


def audit_config(source: Source, name: str, reading: Reading, audit: AuditLog) -> bool:
    """Note the code and the classes that a configuration names. Return whether it names any."""
    if not _CONFIG_NAME.search(name):
        return False
    code: list[str] = []
    classes: dict[str, None] = {}

    def visit(entries: dict[str, Any]) -> dict[str, Any]:
        code.extend(_code_in(entries))
        classes.update((each, None) for each in _classes_in(entries) if not _is_stock(each))
        return entries

    _parse(source, reading, visit)
    audit.model_code += code
    reading.foreign_names |= classes
    return bool(code or classes)


def audit_agent(source: Source, name: str, reading: Reading, audit: AuditLog) -> bool:
    """Look into the pickles that Stable-Baselines3 keeps in JSON. Return whether there are any."""
    if name != "data" or source.peek(0, HEAD_BYTES).lstrip()[:1] not in b"{":
        return False
    settings, has_pickles = _parse(source, reading), False
    for key, value in settings.items() if type(settings) is dict else ():
        if type(value) is dict and type(text := value.get(":serialized:")) is str:
            has_pickles, data = True, b""
            with suppress(ValueError):
                data = base64.b64decode(text.encode())
            audit.examine_bytes(data, format_path((key,)), reading)
    return has_pickles


def _parse(source: Source, reading: Reading, visit: Callable[[Any], Any] | None = None) -> Any:
    limits.current().check("header_bytes", source.size, "the size of the configuration")
    reading.nesting.parse(source.size, "the JSON")
    data = source.read(0, source.size)
    try:
        return json.loads(data, object_hook=visit)
    except RecursionError:
        raise UnreadFormatError("the configuration is nested too deeply") from None
    except ValueError:  # the libraries use this parser too
        return None


def _texts(value: Any) -> list[str]:
    """Return a string, or those in a list or among the values of a dict."""
    items = value.values() if type(value) is dict else value if type(value) is list else [value]
    return [item for item in items if type(item) is str]


def _values(value: Any) -> list[Any]:
    return list(value.values()) if type(value) is dict else [value]


def _code_in(entries: dict[str, Any]) -> Iterator[str]:
    """Describe each reference in one JSON object to code that is no installed package."""
    for key, value in entries.items():
        if key == "auto_map":
            references = [text for each in _values(value) for text in _texts(each)]
        elif key == "custom_pipelines":
            tasks = [task for task in _values(value) if type(task) is dict]
            references = [text for task in tasks for text in _texts(task.get("impl"))]
        elif key == "_class_name" and type(value) is list:
            references = [".".join(_texts(value))]
        elif "_implementation" in key and _KERNEL_KEY.fullmatch(key):
            references = [text for text in _texts(value) if "/" in text]
        else:
            continue
        for text in references:
            where = ", in another repository" * ("--" in text or "/" in text)
            yield f"{key} names {brief(text)}{where}"


def _classes_in(entries: dict[str, Any]) -> Iterator[str]:
    """Yield the qualified names in one JSON object that a library imports."""
    for key in _CLASS_KEYS:  # without a dot it is a key of the library's own table
        yield from (text for text in _texts(entries.get(key)) if "." in text)
    if "type" in entries and "path" in entries and ("idx" in entries or "name" in entries):
        yield from (text for text in _texts(entries["type"]) if "." in text)  # of modules.json
    if "types" in entries and "structure" in entries:  # of a router of sentence-transformers
        yield from _texts(entries["types"])
    if type(entries.get("parent_library")) is str:  # of a PEFT adapter
        yield ".".join(_texts([entries["parent_library"], entries.get("base_model_class")]))
    if "_class_name" in entries or "_blocks_class_name" in entries or "type_hint" in entries:
        for key, value in entries.items():
            if key != "_class_name" and _is_component(value):
                yield ".".join(value[:2])


def _is_component(value: Any) -> bool:
    """A pipeline lists `[library, class]`. A model's `["DownBlock2D", "UpBlock2D"]` is no such."""
    if type(value) is not list or len(_texts(value[:2])) < 2 or _texts(value[2:]):
        return False
    library, name = value[:2]
    return not library[:1].isupper() and (
        name[:1].isupper() or danger_of(f"{library}.{name}") is not None
    )


def _is_stock(name: str) -> bool:
    return name.startswith(_STOCK_PACKAGES) and "--" not in name and danger_of(name) is None
