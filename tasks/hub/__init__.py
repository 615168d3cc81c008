"""Tasks that start from a model that KerasHub loads. They need the extra `hub`."""
