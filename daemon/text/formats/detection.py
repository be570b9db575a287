"""Which format a checkpoint speaks."""

from ....models.checkpoint.folder import CheckpointError
from ..template import ChatTemplate
from .base import ToolFormat
from .deepseek import Dsml
from .gemma import Gemma4
from .generic import Generic
from .harmony import Harmony
from .llama import Llama3
from .mistral import Mistral, MistralList
from .qwen import QwenJson, QwenXml

# In the order in which their signs are looked for, since a template may show several.
_NATIVE = Dsml(), Gemma4(), Harmony(), QwenXml(), QwenJson(), Mistral(), MistralList(), Llama3()
FORMATS: dict[str, ToolFormat] = {each.name: each for each in (*_NATIVE, Generic())}


def choose_format(template: ChatTemplate | None, name: str | None) -> ToolFormat:
    if name is not None and name not in FORMATS:
        known = ", ".join(sorted(FORMATS))
        raise CheckpointError(f"there is no tool format {name!r}; choose one of: {known}")
    if template and template.shows_tools:
        detected = (each for each in _NATIVE if each.sign in template.source)
        return FORMATS[name] if name else next(detected, FORMATS[Generic.name])
    if name not in (None, Generic.name, QwenJson.name):  # Those two write calls alike.
        raise CheckpointError(
            f"the tool format {name!r} needs a chat template that shows the model its tools, and "
            f"this checkpoint has none; choose {Generic.name!r}"
        )
    return FORMATS[Generic.name]
