"""What each worker spends its time and its memory on."""
