"""A machine's GPUs: which are this process's, and whether TensorFlow can use them."""
