"""What several jobs share: opening the data, and building the model and its runners."""
