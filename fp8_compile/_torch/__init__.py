"""The only package that touches torch's private APIs, and the differences between versions."""
