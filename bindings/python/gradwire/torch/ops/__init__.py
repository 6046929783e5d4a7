"""A tensor's way into the runtime and back."""
