"""What the report and the audit's page share: their templates, and their script."""

import base64
import hashlib
import re
from collections.abc import Callable, Sequence
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup, escape


def render_page(package: str, scripts: Sequence[str], clean: Callable[[Any], Any], **values: Any) -> str:
    """Fills in the package's page.html.jinja. Every value goes through `clean`, and is escaped."""

    def sentence(text: str) -> Markup:
        """One of Shunt's messages, which put names in backticks. A model's code fences stay as they are."""
        return Markup(re.sub(r"(?<!`)`([\w .+-]+)`(?!`)", r"<code>\1</code>", str(escape(clean(text)))))

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(package, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: value if hasattr(value, "__html__") else clean(value),
    )
    templates.filters["sentence"] = sentence
    script = "".join((files(package) / name).read_text("utf-8") for name in scripts)
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()  # No other script may run.
    return templates.get_template("page.html.jinja").render(script=script, script_hash=script_hash, **values)
