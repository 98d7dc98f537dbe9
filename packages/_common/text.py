"""Users' text, made safe and short for a message."""


def printable(text: str) -> str:
    """Escape control characters, which could forge log lines or send commands to a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def shortened(text: str) -> str:
    return printable(text if len(text) <= 160 else f"{text[:160]}...")
