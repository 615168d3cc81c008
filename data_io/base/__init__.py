"""What every other module may use: errors, printing, text, limits and checked settings."""
