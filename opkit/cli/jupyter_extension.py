"""The Jupyter server extension that `opkit lab` loads: a saved notebook holds nothing that is live.

An explorer is saved as its still picture, since a reference to a widget outlives its kernel and
would open as "Error displaying widget". A progress bar is not saved at all.
"""

from typing import Any

from opkit.core import progress

_WIDGET = "application/vnd.jupyter.widget-view+json"


def keep_stills(model: dict[str, Any], **_: Any) -> None:
    """Drop progress bars, and the widget of each explorer. Other widgets are saved as they are."""
    content = model.get("content") if model.get("type") == "notebook" else None
    for cell in content.get("cells", ()) if isinstance(content, dict) else ():
        outputs = cell.get("outputs", [])
        outputs[:] = [each for each in outputs if progress.MARK not in each.get("metadata", {})]
        for output in outputs:
            data = output.get("data", {})
            if data.get(_WIDGET, {}).get("opkit_explorer"):
                del data[_WIDGET]


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": __name__}]


def _load_jupyter_server_extension(server: Any) -> None:
    server.contents_manager.register_pre_save_hook(keep_stills)  # beside any hook of the user's
