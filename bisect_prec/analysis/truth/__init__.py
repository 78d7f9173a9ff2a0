"""--truth: the outputs of the library that the model was exported from replace the reference in the verdict."""
