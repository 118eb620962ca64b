"""Checking the syntax of a chat template. A template is parsed, and never compiled or rendered."""

import re

# transformers adds these tags to Jinja, to mark the assistant's turns. They print nothing.
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}")


def find_syntax_error(template: str) -> str | None:
    """Return what is wrong with a template's syntax, and where, or None if nothing is."""
    import jinja2

    environment = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
    try:
        environment.parse(_GENERATION_TAG.sub("", template))
    except jinja2.TemplateSyntaxError as error:
        return f"line {error.lineno}: {error.message}"
    except (RecursionError, ValueError):  # the latter is for a number of thousands of digits
        return "it is too deeply nested, or holds too long a number"
    return None
