"""The Jupyter server extension that `opkit lab` loads: an explorer is saved as its still picture.

A saved reference to a widget outlives its kernel, and would open as "Error displaying widget".
"""

from typing import Any

_WIDGET = "application/vnd.jupyter.widget-view+json"


def keep_stills(model: dict[str, Any], **_: Any) -> None:
    """Drop the widget from each output of an explorer. Other widgets are saved as they are."""
    content = model.get("content") if model.get("type") == "notebook" else None
    for cell in content.get("cells", ()) if isinstance(content, dict) else ():
        for output in cell.get("outputs", ()):
            data = output.get("data", {})
            if data.get(_WIDGET, {}).get("opkit_explorer"):
                del data[_WIDGET]


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": __name__}]


def _load_jupyter_server_extension(server: Any) -> None:
    server.contents_manager.register_pre_save_hook(keep_stills)  # beside any hook of the user's
