"""TensorFlow's formats, versions 0 to 2."""
