"""Files on the Hugging Face hub, which are read at one commit."""

from __future__ import annotations

import dataclasses
import pathlib
from typing import Self

from bridge._core.urls import Url, Version


@dataclasses.dataclass(frozen=True)
class HubUrl(Url):
    is_pinned: bool = dataclasses.field(default=False, compare=False)

    def pinned(self) -> Self:
        from huggingface_hub import HfApi

        if self.is_pinned:
            return self
        with self.asking("read"):
            at = self.system.resolve_path(self.key)
            hub = HfApi(endpoint=self.system.endpoint, token=self.system.token)
            commit = hub.repo_info(at.repo_id, revision=at.revision, repo_type=at.repo_type).sha
        prefix = "" if at.repo_type == "model" else f"{at.repo_type}s/"
        key = f"{prefix}{at.repo_id}@{commit}/{at.path_in_repo}".rstrip("/")
        return dataclasses.replace(self, key=key, is_pinned=True)

    def _forget(self) -> None:
        if not self.is_pinned:
            super()._forget()

    def on_the_web(self) -> tuple[str, dict[str, str]]:
        """Its address and the headers to send, for a client that knows nothing of the hub."""
        from huggingface_hub import hf_hub_url
        from huggingface_hub.utils import build_hf_headers

        with self.asking("read"):
            at = self.system.resolve_path(self.key)
            address = hf_hub_url(
                at.repo_id,
                at.path_in_repo,
                repo_type=at.repo_type,
                revision=at.revision,
                endpoint=self.system.endpoint,
            )
            return address, build_hf_headers(token=self.system.token)

    def fetch(self, start: int, stop: int, version: Version) -> bytes:
        with self.asking("read"):  # By default, it would read 5 MB ahead.
            return bytes(self.system.cat_file(self.key, start, stop, cache_type="none"))

    def upload(self, file: pathlib.Path) -> None:
        from huggingface_hub import HfApi

        with self.asking("write"):  # fsspec's own upload would commit half a file on Ctrl-C.
            at = self.system.resolve_path(self.key)
            HfApi(endpoint=self.system.endpoint, token=self.system.token).upload_file(
                path_or_fileobj=file,
                path_in_repo=at.path_in_repo,
                repo_id=at.repo_id,
                repo_type=at.repo_type,
                revision=at.revision,
            )
