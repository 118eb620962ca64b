"""Which kind of folder serves a URL. Nothing here is imported for a local path."""

from urllib.parse import urlsplit
from urllib.request import url2pathname

from uqff.storage import folder, hub, stores, web


def locate(url: str, mapped: bool) -> tuple[folder.Folder, str | None]:
    url = hub.from_page(url) or url
    scheme = url.partition("://")[0].lower()
    if scheme == "file" and urlsplit(url).netloc in ("", "localhost"):
        return folder.locate(url2pathname(urlsplit(url).path), mapped=mapped)
    if scheme == "hf":
        return hub.locate(url, mapped)
    return web.locate(url) if scheme in ("http", "https") else stores.locate(url)
