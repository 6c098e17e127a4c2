"""Text that every tokenizer and serialiser accepts."""


def well_formed(text: str) -> str:
    """Replace halves of surrogate pairs, which a JSON escape can produce and UTF-8 cannot hold."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
