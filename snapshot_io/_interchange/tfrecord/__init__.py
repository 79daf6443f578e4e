"""TFRecord files of Examples, SequenceExamples or any other records, without TensorFlow."""
