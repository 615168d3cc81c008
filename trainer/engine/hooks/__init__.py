"""Users' functions that the loop calls, their saved state, and the hooks that come with it."""
