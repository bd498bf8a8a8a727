"""A record's tag travels as a header, so every target and layout can carry it."""

TAG_HEADER = "forebay.tag"
