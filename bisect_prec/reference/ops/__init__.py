"""Float64 operators by family. Importing the package registers the standard ones."""
