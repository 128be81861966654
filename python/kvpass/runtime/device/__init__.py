"""The module on its devices, and the calls that it takes."""
