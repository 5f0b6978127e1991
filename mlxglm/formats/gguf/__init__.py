"""GGUF files of the `glm-dsa` architecture, read in place."""
