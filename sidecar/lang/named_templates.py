"""SGLang's chat templates by name, for a model whose tokenizer has none, or not the wanted one."""

from dataclasses import dataclass, replace
from typing import Any

from sidecar.errors import ConfigError, RequestError, suggest
from sidecar.lang.template import Roles, Template

_Around = tuple[str, str]  # the text before a turn's content, and after it


@dataclass(frozen=True)
class NamedTemplate(Template):
    """Fixed text around each role's turn."""

    system: _Around
    user: _Around
    assistant: _Around
    stops: tuple[str, ...] = ()
    image: str = "<image>"
    default_system: str = ""
    has_system_within_user: bool = False  # as Llama 2 has
    start: str = ""  # the BOS, if the tokenizer adds one

    def between(self, roles: Roles, role: str, is_given: bool) -> str:
        if role not in ("system", "user", "assistant"):
            raise RequestError(f"a named chat template has no role {role!r}")
        opening = getattr(self, role)[0]
        if self.has_system_within_user and (*roles, role) in [("system",), ("system", "user")]:
            opening = "" if roles else self.user[0] + opening
        if roles:
            return self.closing(roles) + opening
        has_default = self.default_system and role != "system"
        return self.start + (self.default_system.join(self.system) if has_default else "") + opening

    def closing(self, roles: Roles) -> str:
        return getattr(self, roles[-1])[1]


def _alike(
    opening: str, closing: str, *stops: str, roles: str = "system user assistant", **more: Any
) -> NamedTemplate:
    """One whose turns differ only in the role's name."""
    system, user, assistant = ((opening.format(each), closing) for each in roles.split())
    return NamedTemplate(system, user, assistant, stops, **more)


_BARE = "", ""
_INSTRUCTION, _ANSWER = ("[INST] ", " [/INST]"), ("", " </s><s>")
_CHATML = _alike("<|im_start|>{}\n", "<|im_end|>\n", "<|im_end|>")
_QWEN = replace(_CHATML, default_system="You are a helpful assistant.")
_LLAMA3 = _alike("<|start_header_id|>{}<|end_header_id|>\n\n", "<|eot_id|>", "<|eot_id|>")
_DEEPSEEK_END = "<｜end▁of▁sentence｜>"

_TEMPLATES = {
    "default": _alike("{}:", "\n", roles="SYSTEM USER ASSISTANT"),
    "c4ai-command-r": _alike(
        "<|START_OF_TURN_TOKEN|><|{}_TOKEN|>", "<|END_OF_TURN_TOKEN|>", roles="SYSTEM USER CHATBOT"
    ),
    "chatml": _CHATML,
    "chatml-llava": replace(_QWEN, image="<image>\n"),
    "claude": NamedTemplate(_BARE, ("\n\nHuman: ", ""), ("\n\nAssistant:", "")),
    "deepseek-v3": NamedTemplate(
        _BARE, ("<｜User｜>", ""), ("<｜Assistant｜>", _DEEPSEEK_END), (_DEEPSEEK_END,)
    ),
    "gemma-it": replace(
        _alike("<start_of_turn>{}\n", "<end_of_turn>\n", roles="system user model"),
        system=_BARE, image="<start_of_image>",
    ),
    "glm-4v": _alike(
        "<|{}|>\n", "\n", "<|user|>", "<|endoftext|>", "<|observation|>", image="<|image|>"
    ),
    "granite-3-instruct": _alike(
        "<|start_of_role|>{}<|end_of_role|>", "<|end_of_text|>", "<|end_of_text|>"
    ),
    "llama-2-chat": NamedTemplate(
        ("<<SYS>>\n", "\n<</SYS>>\n\n"), _INSTRUCTION, _ANSWER, has_system_within_user=True
    ),
    "llama-3-instruct": replace(_LLAMA3, image="<|image|>"),
    "llama-3-instruct-llava": replace(_LLAMA3, image="<image>\n"),
    "llama-4": _alike(
        "<|header_start|>{}<|header_end|>\n\n", "<|eot|>", "<|eot|>", image="<|image|>"
    ),
    "mistral": NamedTemplate(
        ("[SYSTEM_PROMPT] ", " [/SYSTEM_PROMPT]"), _INSTRUCTION, _ANSWER, ("</s>",), "[IMG]"
    ),
    "qwen": _QWEN,
    "qwen2-vl": replace(_QWEN, image="<|vision_start|><|image_pad|><|vision_end|>"),
    "vicuna_v1.1": NamedTemplate(
        ("", " "), ("USER:", " "), ("ASSISTANT:", "</s>"), image=" <image>\n",
        default_system="A chat between a curious user and an artificial intelligence assistant. "
        "The assistant gives helpful, detailed, and polite answers to the user's questions.",
    ),
    "yi-1.5": replace(
        _CHATML, system=_BARE, user=("<|im_start|>user\n", "<|im_end|>\n<|im_start|>assistant\n"),
        assistant=("", "<|im_end|>\n"),
    ),
}  # fmt: skip


def named_template(name: str, start: str = "") -> NamedTemplate:
    if not isinstance(name, str) or name not in _TEMPLATES:
        hint = suggest(name, _TEMPLATES) or f"; there are {', '.join(_TEMPLATES)}"
        raise ConfigError(f"there is no chat template named {name!r:.60}{hint}")
    return replace(_TEMPLATES[name], start=start)
