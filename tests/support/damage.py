"""What a power cut may make of a file's bytes."""

DAMAGE = {
    "emptied": lambda data: b"",
    "cut short": lambda data: data[: len(data) // 2],
    "zero-filled": lambda data: bytes(len(data)),
}
