"""What decides a prompt beside the base model and the task. A run keeps it, so that its prompts never change."""

import json
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import Any

from shunt.core.errors import InputError

CHAT_FILE = "chat.json"  # in a run's folder


@dataclass(frozen=True)
class ChatSetup:
    today: date = field(default_factory=date.today)  # for templates that print it
    template: str | dict[str, str] | None = None  # an adapter's own, in place of the base model's
    special_tokens: dict[str, str] = field(default_factory=dict)  # those that the adapter's template was used with
    unchecked: bool = False  # a run begun by version 0.1, which gave the template its messages as they were

    @classmethod
    def of_adapter(cls, adapter: str | None) -> "ChatSetup":
        """transformers saves a template in one of three files, by its version. The first that is there counts."""
        if not adapter:
            return cls()
        folder = Path(adapter)
        settings = _read_json(folder / "tokenizer_config.json")
        template = _read_json(folder / "chat_template.json").get("chat_template") or settings.get("chat_template")
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}
        files = {file.stem: file for file in folder.glob("additional_chat_templates/*.jinja")}
        if (default := folder / "chat_template.jinja").is_file():
            files["default"] = default
        if named := {name: file.read_text("utf-8-sig") for name, file in files.items()}:
            template = named["default"] if named.keys() == {"default"} else named
        if not template:
            return cls()
        tokens = {name: token for name in ("bos_token", "eos_token") if (token := settings.get(name))}
        return cls(date.today(), template, {k: t["content"] if isinstance(t, dict) else t for k, t in tokens.items()})

    @classmethod
    def of_run(cls, run: Path, adapter: str | None) -> "ChatSetup":
        if saved := _read_json(run / CHAT_FILE):
            try:
                today = date.fromisoformat(saved["today"])
                return cls(today, saved["template"], saved["special_tokens"], saved.get("unchecked", False))
            except (KeyError, TypeError, ValueError) as error:
                raise InputError(f"{run / CHAT_FILE} is damaged ({error!r}); restore it from a copy") from error
        if (start := run / "checkpoints" / "step-000000").exists():  # Version 0.1 used the base model's template.
            return cls(date.fromtimestamp(start.stat().st_mtime), unchecked=True)
        return cls.of_adapter(adapter)

    def as_json(self) -> str:
        return json.dumps(vars(self), indent=2, default=str) + "\n"

    def apply_to(self, tokenizer: Any) -> None:
        for name, token in self.special_tokens.items():
            if token not in tokenizer.get_vocab():
                raise InputError(
                    f"the adapter's {name} {token!r} is no token of the base model; merge the adapter first"
                )
            setattr(tokenizer, name, token)
        tokenizer.chat_template = self.template or tokenizer.chat_template

    def own_template(self, base_tokenizer: Any) -> str | dict[str, str] | None:
        """None for a mere copy of the base tokenizer's, which must not displace the template of its processor."""
        return None if self.template == base_tokenizer.chat_template else self.template


def _read_json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes())) if file.is_file() else {}
    except (OSError, TypeError, ValueError) as error:
        raise InputError(f"{file} is damaged ({error}); restore it from a copy") from error
