"""Float64 operators of the com.microsoft domain. Importing the package registers them."""
