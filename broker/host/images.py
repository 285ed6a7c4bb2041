"""The names of container images. This module uses only the standard library."""

import re

_PULLED = re.compile(
    r"(docker|oras|library|shub|https?)://|(docker-archive|docker-daemon|oci-archive|oci):"
)


def is_pulled(image: str) -> bool:
    """Tells whether Apptainer gets and converts the image. Otherwise it is a file or a folder."""
    return bool(_PULLED.match(image))
