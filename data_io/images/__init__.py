"""Images: reading their files on the host, decoding and rendering them, and drawing on them."""
