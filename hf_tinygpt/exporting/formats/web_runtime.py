"""The JavaScript libraries that the playground runs on, each pinned to a version and to its bytes.

To move a pin, install the new version with npm, and take `integrity_of` its file.
"""

import base64
import hashlib
from dataclasses import dataclass
from pathlib import Path

from ...runtime.errors import InputError
from ...runtime.terminal import shell_command

CDN = "https://cdn.jsdelivr.net/npm"  # serves the files of npm's packages as they are
VERSIONS = {"onnxruntime-web": "1.31.1", "@huggingface/tokenizers": "0.2.0", "@huggingface/jinja": "0.5.13"}
REQUIREMENTS = [f"{package}@{version}" for package, version in VERSIONS.items()]


@dataclass(frozen=True)
class Library:
    package: str
    file: str
    integrity: str

    @property
    def url(self) -> str:
        return f"{CDN}/{self.package}@{VERSIONS[self.package]}/{self.file}"

    def read(self, folder: Path) -> bytes:
        """Its bytes, from a folder in which npm has installed it, or from that folder's node_modules."""
        is_modules = folder.name == "node_modules"
        prefix = folder.parent if is_modules else folder
        file = prefix / "node_modules" / self.package / self.file
        install = shell_command(["npm", "install", "--prefix", str(prefix), *REQUIREMENTS])
        if not file.is_file():
            raise InputError(f"--runtime {folder} has no {self.package}. Install it:\n  {install}")
        if integrity_of(content := file.read_bytes()) != self.integrity:
            raise InputError(
                f"{file} is not the file of {self.package} {VERSIONS[self.package]}, which the page is made for. "
                f"Install that version:\n  {install}"
            )
        return content


LIBRARIES = {
    "ort": Library(
        "onnxruntime-web",
        "dist/ort.wasm.bundle.min.mjs",
        "sha384-6BIdAwCg9wGA2hDYLN3zCVAyr+OTK4s2qFUOqXyyOMHOmbTE+W9CyVIpApOKhHN8",
    ),
    "wasm": Library(
        "onnxruntime-web",
        "dist/ort-wasm-simd-threaded.wasm",
        "sha384-bQJgW/bZhNOlc9KU45Zu0dyd0EFfNpkOZjfHyH/90dkZQSBBGkFTsAJaabSyYA4Z",
    ),
    "tokenizers": Library(
        "@huggingface/tokenizers",
        "dist/tokenizers.min.mjs",
        "sha384-Tl2lMbeE3RCGFLOUGQ7LhvaagysxiOw/9dulz2sD6jxNa1MckRJQBbYdVHhOoqEs",
    ),
    "jinja": Library(  # only for a chat template
        "@huggingface/jinja",
        "dist/index.js",
        "sha384-9EbgKK/B/cQ0Q7TOpSlQKKJASdhCyQa+2Ro4jHG0Qy9wiWQDjuhXlvUyC35RSh9y",
    ),
}


def integrity_of(content: bytes) -> str:
    """The hash that a browser checks a download against (Subresource Integrity)."""
    return "sha384-" + base64.b64encode(hashlib.sha384(content).digest()).decode()
