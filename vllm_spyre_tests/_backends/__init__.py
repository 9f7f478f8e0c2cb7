"""A backend holds all that is specific to a plugin, a version or a kind of device."""
