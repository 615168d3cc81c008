"""Running an export over new inputs."""
